"""DeepSpeed ZeRO, stages 1 to 3. All that depends on DeepSpeed's version is in this file."""

import logging
import os
import sys
import warnings
from contextlib import redirect_stdout
from typing import Any

import torch
from torch import nn

from fastnoisy.distributed.world import World, ensure_process_group
from fastnoisy.loading.batches import Batch
from fastnoisy.models.classifier import Classifier
from fastnoisy.settings import Settings
from fastnoisy.training.engines import gloo
from fastnoisy.training.engines.base import Engine, LossOf, State
from fastnoisy.training.optimization import blank_state, moment_names, trainable

os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")
with redirect_stdout(sys.stderr):  # its log handlers keep the stream that they find, and stdout is for results
    import deepspeed
    from deepspeed import utils

utils.logger.setLevel(logging.ERROR)
warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # in DeepSpeed's calls
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or the first start on a CPU compiles it for a minute

_BUCKET = 6_000_000
"""Elements in each exchange. DeepSpeed's 500 million would take 2 GB."""


def _forget_destroyed_group() -> None:
    """DeepSpeed keeps its copy of the process group for good, but the user's code may have destroyed that since."""
    if utils.groups._WORLD_GROUP not in torch.distributed.distributed_c10d._world.pg_group_ranks:
        utils.groups._WORLD_GROUP = None


class ZeroEngine(Engine):
    name = "deepspeed"

    def __init__(self, module: Classifier, settings: Settings, world: World) -> None:
        super().__init__(module, settings, world)
        ensure_process_group(world.device)
        _forget_destroyed_group()
        os.environ.setdefault("LOCAL_RANK", str(world.device.index or 0))
        # Mixed precision is the backbone's autocast, because DeepSpeed's own bf16 mode breaks BatchNorm.
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": settings.accumulation,
            "gradient_clipping": 0.0,
            "steps_per_print": sys.maxsize,
            "zero_allow_untested_optimizer": True,
            "timers": {"throughput": {"enabled": False}},  # it waits for the device twice in each pass
            "zero_optimization": {
                "stage": settings.zero_stage,
                "reduce_bucket_size": _BUCKET,
                # Each slice of the gradient goes to its owner alone. By default all ranks get all of it.
                "use_multi_rank_bucket_allreduce": False,
                # At stages 1 and 2, overlapping waits for the whole device at each bucket, and the norm is read back.
                "overlap_comm": settings.zero_stage == 3 and world.device.type == "cuda",
                "compute_grad_norm": settings.zero_stage == 3,
            },
        }
        with redirect_stdout(sys.stderr):
            self._engine: Any = deepspeed.initialize(model=module, optimizer=self.optimizer, config=config)[0]
        self._zero = self._engine.optimizer
        self._parameters = trainable(module)
        if world.device.type == "cpu":
            backend = deepspeed.comm.comm.cdb
            backend.reduce = gloo.reduce
            backend.reduce_scatter_tensor = gloo.reduce_scatter

    def train_pass(self, batch: Batch, loss_of: LossOf, *, ends_step: bool) -> None:
        # DeepSpeed counts the passes itself, and divides by their number; the batch's weights already have.
        self._engine.backward(loss_of(self._engine(batch)) * self.settings.accumulation)
        self._engine.step()

    def weights(self) -> State:
        weights = self.module.state_dict()
        if self.settings.zero_stage == 3:
            weights |= {name: utils.safe_get_full_fp32_param(p) for name, p in self._parameters.items()}
            frozen = {name: p for name, p in self.module.named_parameters() if name not in self._parameters}
            with deepspeed.zero.GatheredParameters(list(frozen.values())):  # they have no fp32 copy
                weights |= {name: parameter.detach().clone() for name, parameter in frozen.items()}
        return weights

    @torch.no_grad()
    def load_weights(self, weights: State) -> None:
        with deepspeed.zero.GatheredParameters(list(self.module.parameters()), modifier_rank=0):
            for name, tensor in self.module.state_dict().items():
                tensor.copy_(weights[name])
        for name, parameter in self._parameters.items():
            if self.settings.zero_stage < 3:
                utils.safe_set_full_fp32_param(parameter, weights[name].to(self.world.device))
            else:
                utils.safe_set_local_fp32_param(parameter, self._share_of(weights[name]))

    def moments(self) -> State:
        self._link_moments()
        return {
            f"{moment}/{name}": utils.safe_get_full_optimizer_state(parameter, moment)
            for name, parameter in self._parameters.items()
            for moment in moment_names(self.optimizer)
        }

    def load_moments(self, moments: State, step: int) -> None:
        stage_3 = self.settings.zero_stage == 3
        for partition in (
            self._zero.fp32_partitioned_groups_flat if stage_3 else self._zero.single_partition_of_fp32_groups
        ):
            blank_state(self.optimizer, partition, step)
        self._link_moments()
        for name, parameter in self._parameters.items():
            for moment in moment_names(self.optimizer):
                whole = moments[f"{moment}/{name}"]
                if stage_3:
                    utils.safe_set_local_optimizer_state(parameter, self._share_of(whole), moment)
                else:
                    utils.safe_set_full_optimizer_state(parameter, whole.to(self.world.device), moment)

    def _share_of(self, whole: torch.Tensor) -> torch.Tensor:
        """Return this rank's part at stage 3. DeepSpeed's own setters fail where a tensor does not divide evenly."""
        padded = nn.functional.pad(whole.flatten(), (0, -whole.numel() % self.world.size))
        return padded.view(self.world.size, -1)[self.world.rank].to(self.world.device)

    def _link_moments(self) -> None:
        """Stages 1 and 2 link parameters to moments after the first group's update, when other groups have none."""
        if self.settings.zero_stage < 3:
            self._zero._relink_hp_params_optimizer_state()

    def close(self) -> None:
        self._engine.destroy()
