"""The rest of the package, on the older PyTorch that torch-xla needs."""

import importlib
import pkgutil

import pytest

import megatron
from megatron.config.pipeline import Stages
from megatron.engines.pipeline.schedules import order_of_work, timeline


def test_every_module_imports():
    names = [module.name for module in pkgutil.walk_packages(megatron.__path__, "megatron.")]
    assert len(names) > 100
    for name in names:
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            assert error.name in ("triton", "lm_eval"), name  # extras


@pytest.mark.parametrize("schedule", ["interleaved", "zero_bubble", "zbv", "dualpipev"])
def test_pytorchs_schedules_are_read(schedule):
    stages = Stages(schedule, ranks=2, chunks=2)
    kinds = [slot.work.kind for slot in timeline(stages, order_of_work(stages, 4))]
    assert kinds.count("F") == kinds.count("B") + kinds.count("I") == 16
