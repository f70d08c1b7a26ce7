"""The settings of `train`. A field's docstring is its help text."""

import dataclasses
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le, Lt

from fastnoisy.settings.methods import (
    AutoSettings,
    BootstrapSettings,
    CoTeachingSettings,
    DatSettings,
    ElrSettings,
    ExpertNetSettings,
    PencilSettings,
)
from fastnoisy.settings.ranges import Count, Fraction, Share, Side, Switch, Weight
from fastnoisy.settings.validation import flatten

NO_TEACHER = "none"
BASE_BATCH = 64
"""The global batch for which the default learning rates were tuned. It is the default on CPUs."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    method: str = "auto"
    """auto, ce, dat, expertnet, bootstrap, forward, coteaching, pencil, d2l, xiao, elr, or your own module:Class."""
    model: str = "resnet50"
    """Any timm model."""
    pretrained: bool = True
    """Start from the model's published weights."""
    init: str | None = None
    """Start from this run's best weights, or from a safetensors or .pth file of the model's weights."""
    teacher: str | None = None
    """auto's frozen teacher: any timm model, or none. If unset, a DINOv2, or none with --no-pretrained."""
    teacher_size: Side | None = None
    """Side of the teacher's input; chosen for the teacher and the data if unset."""
    epochs: Count = 10
    """Visits of each sample in the main stream. A finished run goes on if this is raised."""
    batch_size: Annotated[int, Ge(2)] | None = None
    """The main stream's global batch, on any number of ranks. If unset, 64 on CPUs, and up to 256 for each GPU."""
    image_size: Side | None = None
    """Side of the network's input; the model's own if unset."""
    progressive: bool = False
    """Start at half the image size and grow to all of it."""
    train_fraction: Share = 1.0
    """Train on this stratified share of the training samples."""
    seed: int = 0
    """Seeds the weights, the sample order and the crops."""
    order: Literal["auto", "global", "shards"] = "auto"
    """Shuffle all samples, or within windows of shards. auto is shards for data at a URL."""
    label_version: Annotated[int, Ge(0)] | None = None
    """The labels to train on; if unset, the current version, or the one that a resumed run started on."""
    clean_ratio: Annotated[float, Gt(0), Le(4)] = 0.5
    """Images of the second stream for each image of the main stream."""

    optimizer: Literal["adamw", "adam", "sgd", "rmsprop"] = "adamw"
    """SGD and RMSProp have momentum 0.9, and RMSProp an epsilon of 1."""
    nesterov: bool = True
    """Use Nesterov's momentum in SGD."""
    lr: Weight | None = None
    """Peak learning rate; if unset, chosen from the optimizer, the model, the batch size and --pretrained."""
    weight_decay: Weight | None = None
    """Spares biases and norms; if unset, 0.05 for AdamW, 0 for Adam and 0.0005 for the others."""
    warmup: Annotated[float, Ge(0), Lt(1)] = 0.1
    """The share of the steps over which the rate rises."""
    schedule: Literal["cosine", "constant", "linear", "step"] = "cosine"
    """How the rate then falls."""
    decay_after: Annotated[float, Gt(0), Lt(1)] = 0.4
    """The share of the steps after which `linear` starts to fall, and after each of which `step` divides by 10."""
    dropout: Annotated[float, Ge(0), Lt(1)] = 0.0
    """The share of a timm model's features that is dropped."""
    min_crop_area: Share = 0.6
    """The least share of an image's area in a training crop."""
    flip: bool = True
    """Mirror half of the training images."""
    augment: Literal["none", "trivial"] = "none"
    """trivial adds TrivialAugment: one random change of geometry or colour for each image."""
    averaging: Fraction = 0.0
    """Validate and publish a moving average of the weights over about this share of the run."""
    eval_crop: Share = 0.875
    """The side of the evaluation's centre crop, as a share of the shorter side."""

    auto: AutoSettings = field(default_factory=AutoSettings)
    dat: DatSettings = field(default_factory=DatSettings)
    expertnet: ExpertNetSettings = field(default_factory=ExpertNetSettings)
    bootstrap: BootstrapSettings = field(default_factory=BootstrapSettings)
    coteaching: CoTeachingSettings = field(default_factory=CoTeachingSettings)
    pencil: PencilSettings = field(default_factory=PencilSettings)
    elr: ElrSettings = field(default_factory=ElrSettings)

    engine: Literal["auto", "torch", "deepspeed"] = "auto"
    """auto is DeepSpeed on several GPUs, where it is installed."""
    zero_stage: Annotated[int, Ge(1), Le(3)] = 1
    """DeepSpeed's ZeRO stage."""
    loader: Literal["auto", "dali", "nvimgcodec", "nvjpeg", "torchvision"] = "auto"
    """The image decoder. On a GPU, auto times the installed ones and takes the fastest that is right."""
    cache: Switch = "auto"
    """Decode each image once, and keep it on the device. auto is on where the images fit, unless --loader is named."""
    workers: Count | None = None
    """Decoding threads of each rank; chosen from the cores if unset."""
    accumulation: Count = 1
    """Split each batch into this many passes, to save memory."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """auto is bf16 where the hardware has it."""
    kernels: Literal["auto", "triton", "torch"] = "auto"
    """The loss kernels and the fused ResNet. auto is Triton on a GPU."""
    compile: Switch = "auto"
    """torch.compile. auto is on for long GPU runs of models that have no fused kernels."""
    cuda_graphs: Switch = "auto"
    """Replay a small network's whole step, or a fused ResNet's backbone, from a CUDA graph."""
    log_every: Count = 50
    """Steps between training lines in metrics.jsonl."""
    checkpoint_minutes: Annotated[float, Ge(0)] = 10.0
    """Time between checkpoints. One is also taken after each epoch, and on SIGTERM or SIGUSR1."""
    keep_checkpoints: Annotated[int, Ge(2)] = 2
    """How many of the newest checkpoints stay."""
    wandb: str | None = None
    """Also log to this Weights & Biases project."""

    @property
    def starts_trained(self) -> bool:
        return self.pretrained or self.init is not None

    @property
    def has_teacher(self) -> bool:
        return self.teacher not in (None, NO_TEACHER)

    @property
    def global_batch(self) -> int:
        return self.batch_size or BASE_BATCH


RUNTIME_SETTINGS = frozenset(
    """engine zero_stage loader cache workers accumulation precision kernels compile cuda_graphs log_every
    checkpoint_minutes keep_checkpoints wandb""".split()  # noqa: SIM905
)
"""They say how a run is computed and not what, so a resumed run may change them."""


def defining(settings: Settings) -> dict[str, Any]:
    """Return the flat settings that decide what a run computes. Another method's own do not."""
    values = dataclasses.asdict(settings)
    ours = ":" not in settings.method  # anyone's subclass may read any section
    others = {name for name, value in values.items() if isinstance(value, dict) and name != settings.method and ours}
    return flatten({name: value for name, value in values.items() if name not in RUNTIME_SETTINGS | others})
