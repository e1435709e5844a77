import pytest

from tests.support.checkpoints import named


@pytest.fixture
def small(tiny, tmp_path):
    """Six steps of one layer, of which every second is saved."""
    keys = {"num_layers": 1, "train_iters": 6, "checkpoint_factor": 2, "eval_interval": 0}
    return named(tiny, tmp_path, "save") | keys | {"train_micro_batch_size_per_gpu": 8}
