import shutil
from pathlib import Path

import pytest

from tests.support.checkpoints import AWKWARD, attempt, named
from tests.support.harness import run_ranks
from tests.support.probes import layout


@pytest.fixture(scope="session")
def small(corpus):
    """Six steps, of which every second is saved."""
    return corpus | {
        "num_layers": 1,
        "hidden_size": 16,
        "num_attention_heads": 2,
        "max_position_embeddings": 8,
        "train_batch_size": 2,
        "train_iters": 6,
        "eval_iters": 0,
        "log_interval": 1,
        "checkpoint_factor": 2,
        "device": "cpu",
        "compile": False,
    }


@pytest.fixture(scope="session")
def unbroken(small, tmp_path_factory):
    """The config of a finished run of two ranks, whose folder no test changes."""
    values = named(small | layout(data=2, zero=1), tmp_path_factory.mktemp("unbroken"), AWKWARD)
    run_ranks(2, attempt, values)
    return values


@pytest.fixture
def finished(unbroken, tmp_path):
    """A copy of that run, and its folder."""
    values = named(unbroken, tmp_path, AWKWARD)
    return values, Path(shutil.copytree(unbroken["save"], values["save"]))
