"""The start-up lines."""

from dataclasses import replace
from types import SimpleNamespace

import torch

from megatron.checkpoint.compatibility import describe_differences
from megatron.training.summary import opening_lines
from tests.support.checkpoints import plan


def test_a_job_says_once_that_it_compiles(tiny):
    def says_so(run, compiled):
        model = SimpleNamespace(description="", compiled=compiled, device=torch.device("cpu"))
        return [*opening_lines(run, model)][-1].startswith("compiling the model")

    run = plan(tiny)
    assert says_so(run, compiled=True)
    assert not says_so(run, compiled=False)
    assert not says_so(replace(run, follows_rollback=True), compiled=True)


def test_only_the_entries_that_changed_are_named():
    old = {"callbacks": [{"type": "a", "every": 1}], "params": {"betas": [1, 2], "eps": None}}
    new = {"callbacks": [{"type": "a", "every": 2}], "params": {"betas": [1, 3]}}
    assert describe_differences(new, old) == [
        "callbacks[0].every is 2, but 1 there",
        "params.betas is [1, 3], but [1, 2] there",
        "params.eps is not set, but None there",
    ]
