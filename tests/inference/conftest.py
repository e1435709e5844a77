import os

import pytest

from tests import harness
from tests.inference.helpers import SHAPE, write_tasks


@pytest.fixture(scope="session", autouse=True)
def offline_data_sets():
    os.environ.update(
        HF_DATASETS_OFFLINE="1", HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HUB_DISABLE_TELEMETRY="1"
    )


@pytest.fixture(scope="session")
def trained(corpus, tmp_path_factory):
    """The config of a finished run. Its embedding has 305 rows for 301 tokens."""
    folder = tmp_path_factory.mktemp("trained")
    values = corpus | SHAPE
    values |= {
        "pos_emb": "rotary",
        "make_vocab_size_divisible_by": 5,
        "optimizer": {"type": "Adam", "params": {"lr": 5e-3}},
        "train_micro_batch_size_per_gpu": 8,
        "train_iters": 300,
        "eval_iters": 1,
        "extra_save_iters": [0],
        "compile": False,
        "save": str(folder / "checkpoints"),
        "log_dir": str(folder / "logs"),
    }
    harness.train(values)
    return values


@pytest.fixture(scope="session")
def tasks(tmp_path_factory):
    """The config keys of four local tasks."""
    pytest.importorskip("lm_eval")
    folder = tmp_path_factory.mktemp("tasks") / "own"
    return {"eval_tasks": write_tasks(folder), "eval_task_dir": str(folder)}
