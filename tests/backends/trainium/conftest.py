import os

import pytest

from megatron.runtime.trainium import host
from tests.backends.trainium.stand_in import make_host


@pytest.fixture
def on_host(tmp_path, monkeypatch):
    """Call it to put this process on a host, with an environment that holds nothing else."""

    def place(instance, chips=16, efa=True, packages=(), **variables):
        root = make_host(tmp_path / f"{instance}-{chips}-{efa}", instance, chips, efa)
        monkeypatch.setattr(host, "ROOT", root)
        monkeypatch.setattr(host, "missing", lambda *names: [n for n in names if n not in packages])
        monkeypatch.setattr(os, "environ", {name: str(v) for name, v in variables.items()})

    return place
