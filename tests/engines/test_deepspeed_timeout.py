"""DeepSpeed's own process group waits as long as `collective_timeout` says."""

import pytest
import torch

from tests.support.harness import run_ranks
from tests.support.probes import layout, start


def _seconds(values):
    engine, _ = start(values)
    group = engine.model.zero._engine.optimizer.dp_process_group
    return group._get_backend(torch.device("cpu")).options._timeout.total_seconds()


@pytest.mark.slow
def test_its_group_has_the_configs_timeout(tiny):
    pytest.importorskip("deepspeed")
    values = tiny | layout(data=2, zero=1, engine="deepspeed", collective_timeout=4321)
    assert run_ranks(2, _seconds, values) == [4321, 4321]
