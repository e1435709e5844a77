"""The checks that ranks make at the start."""

import os
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron.config import Config, Settings
from megatron.data import write_token_file
from megatron.errors import UserError
from megatron.mpu import consistency_checks
from megatron.training.run import plan_run
from megatron.training.starting import build_engine
from tests.support.harness import run_ranks


def _start_each(values, cases):
    """Each rank is in a folder of its own, and rank 2 has the case's keys."""
    consistency_checks.SECONDS_FOR_A_FILE_TO_SHOW = 0.3
    rank = dist.get_rank()
    Path(f"host{rank}").mkdir()
    os.chdir(f"host{rank}")
    outcomes = []
    for case in cases:
        try:
            settings = Settings().updated(values | (case if rank == 2 else {}), "the test")
            outcomes.append(build_engine(plan_run(settings, 4)) and "started")
        except UserError as error:
            outcomes.append(str(error))
    return outcomes


def test_a_rank_that_differs_is_named_on_every_rank(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_token_file(tmp_path / "other", [range(300)] * 40, 301)
    (tmp_path / "mount").symlink_to(tmp_path)
    cases = {
        "another config than rank 0: seed is 7, not 1234": {"seed": 7},
        "another config than rank 0: model_parallel_size is 2": {"model_parallel_size": 2},
        'another config than rank 0: save is null, not "set"': {"save": None},
        "save: rank 2 does not see the folder": {"save": "save"},
        "other tokens for rank 2": {"data_path": str(tmp_path / "other")},
        "started": {
            "save": str(tmp_path / "mount/save"),
            "log_dir": "elsewhere",
            "launcher": "ssh",
        },
    }
    values = tiny | {"save": str(tmp_path / "save")}
    for outcomes in run_ranks(4, _start_each, values, list(cases.values())):
        for expected, outcome in zip(cases, outcomes, strict=True):
            assert expected in outcome
    assert list((tmp_path / "save").iterdir()) == []


class _Traffic(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d":
            self.values += sum(leaf.numel() for leaf in tree_leaves(args) if hasattr(leaf, "numel"))
        return function(*args, **kwargs or {})


def _values_sent(values):
    counts = []
    for ranks in (2, 16384):
        dist.destroy_process_group()
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
        with _Traffic() as traffic:
            consistency_checks.check_same_config(Config.from_values(values))
            consistency_checks.check_shared_folder(Path(values["log_dir"]), "save")
        counts.append(traffic.values)
    return counts


def test_the_checks_cost_a_rank_no_more_in_a_large_job(tiny):
    [[few, many]] = run_ranks(1, _values_sent, tiny)
    assert 0 < few == many


def test_ranks_are_not_left_idle_silently(tiny):
    with pytest.raises(UserError, match="ask for 16 ranks, but 1 were started"):
        run_ranks(1, _start, tiny | {"num_gpus": 8, "num_nodes": 2})


def _start(values):
    build_engine(plan_run(Settings().updated(values, "the test"), 1))
