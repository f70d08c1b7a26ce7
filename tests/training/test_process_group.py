"""Training in a process whose own code uses torch.distributed too."""

import torch.distributed as dist
from runs import assert_same_weights, train


def test_deepspeed_trains_again_after_the_user_destroyed_the_process_group(data, tmp_path):
    train(data, tmp_path / "before", engine="deepspeed", epochs=1)
    dist.destroy_process_group()
    train(data, tmp_path / "after", engine="deepspeed", epochs=1)
    assert_same_weights(tmp_path / "after", tmp_path / "before")
