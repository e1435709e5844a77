"""The run that a page's `config.yml` gives if nothing stops it or moves it."""

from pathlib import Path

from megatron.config import read_files
from tests.support.harness import column, train


def unbroken_losses():
    values = read_files([Path("config.yml")]).values
    changes = {"save": None, "log_dir": "unbroken", "compile": False}
    return column(train(values | changes), "loss")
