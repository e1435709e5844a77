"""Hybrid sharding, offload, and the order of work under ZeRO 0 and 1."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron.config import Config
from megatron.errors import UserError
from megatron.model import count_parameters
from tests.support.harness import column, run_ranks, train
from tests.support.probes import (
    LLAMA,
    PYTHIA,
    assert_same_step,
    first_step,
    first_steps,
    layout,
    start,
)


def offloaded(stage):
    return {"zero_optimization": {"stage": stage, "offload_optimizer": {"device": "cpu"}}}


def test_hybrid_sharding_and_offload_give_one_process_gradients(tiny):
    values = tiny | LLAMA | {"train_micro_batch_size_per_gpu": 1}
    variants = [
        *(layout(data=4, zero=stage, zero_shard_size=2) for stage in range(4)),
        layout(data=4, zero=3, zero_shard_size=1),
        layout(data=4) | offloaded(1),
        layout(data=2, tensor=2, sequence=True) | offloaded(3),
    ]
    expected = first_step(values)
    for actual in first_steps([values | keys for keys in variants]):
        assert_same_step(actual, expected)


@pytest.mark.slow
def test_hybrid_sharding_with_a_table_that_several_chunks_use(tiny):
    values = tiny | {"pos_emb": "rpe", "num_layers": 4, "train_micro_batch_size_per_gpu": 1}
    keys = layout(data=4, pipe=2, zero=2, zero_shard_size=2, pipeline_schedule="interleaved")
    assert_same_step(first_step(values | keys), first_step(values))


def test_a_run_resumes_across_hybrid_sharding_and_offload(tiny, tmp_path):
    values = tiny | PYTHIA | {"train_iters": 9}
    expected = train(values | {"log_dir": str(tmp_path / "whole")})
    values |= {"save": str(tmp_path / "save"), "exit_interval": 3}
    train(values | layout(data=4, zero=1, zero_shard_size=2), 4)
    train(values | layout(data=2) | offloaded(2), 2)
    metrics = train(values | layout(data=4, zero_shard_size=2) | offloaded(3), 4)
    assert column(metrics, "loss") == pytest.approx(column(expected, "loss"), abs=1e-4)


class Events(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.__name__.partition(".")[0].strip("_"))
        result = operator(*args, **kwargs or {})
        is_new = not any(returned.alias_info for returned in operator._schema.returns)
        if isinstance(result, torch.Tensor) and is_new:
            self.largest = max(self.largest, result.numel())
        return result


def _second_step(values):
    engine, batches = start(values, steps=2)
    for batch in batches:
        with Events() as events:
            engine.accumulate(batch)
        engine.update()
    return events.names, events.largest, sum(s.values.numel() for s in engine.model.shards)


def test_sums_start_during_the_backward_pass_and_split_inside_a_group(tiny):
    values = tiny | PYTHIA | layout(data=4, zero=1, zero_shard_size=2)
    names, _, masters = run_ranks(4, _second_step, values)[0]
    sums = [at for at, name in enumerate(names) if name == "reduce_scatter_base"]
    last_product = max(at for at, name in enumerate(names) if name == "add_weight_gradient")
    # All but those of the last product's own matrix and the embedding.
    assert sum(at < last_product for at in sums) == len(sums) - 2
    assert masters == pytest.approx(count_parameters(Config.from_values(values), 301) / 2, rel=0.05)


def test_no_tensor_as_large_as_a_matrix_is_made_in_a_pass(tiny):
    values = tiny | PYTHIA | {"hidden_size": 128, "seq_length": 4}
    [(_, largest, _)] = run_ranks(1, _second_step, values)
    assert largest < 128 * 128


def test_muon_is_refused_with_offload(tiny):
    muon = {"optimizer": {"type": "Muon", "params": {"lr": 0.01}}}
    with pytest.raises(UserError, match=r"offload in zero_optimization does not work with .*muon"):
        Config.from_values(tiny | muon | offloaded(1))
