"""Muon against PyTorch's, and on other layouts against one process."""

from collections import Counter
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron.diagnostics.assembly import relative_errors
from megatron.optim import muon_batches
from tests.support.checkpoints import assert_bit_equal, named, stored
from tests.support.harness import column, run_ranks, train
from tests.support.probes import LLAMA, assemble, blocks_of, layout, start

MUON = {
    "optimizer": {"type": "Muon", "params": {"lr": 0.01}},
    "warmup": 0,
    "lr_decay_style": "constant",
}


def _errors_against_pytorch(values):
    engine, batches = start(values, steps=3)
    shards = engine.model.shards
    initial = [shard.values.clone() for shard in shards]
    twins = [tensor.clone() for tensor in initial]
    named_twins = list(zip((shard.name for shard in shards), twins, strict=True))
    matrices = [twin for name, twin in named_twins if twin.ndim == 2 and "embedding" not in name]
    tables = [twin for name, twin in named_twins if "embedding" in name]
    references = [
        torch.optim.Muon(matrices, lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(tables, lr=0.01, weight_decay=0.1),
        torch.optim.AdamW([twin for twin in twins if twin.ndim == 1], lr=0.01, weight_decay=0),
    ]
    for batch in batches:
        engine.accumulate(batch)
        shards[0].values.grad.fill_(torch.inf)  # this step must leave no trace
        engine.update()
        engine.accumulate(batch)
        for shard, twin in zip(shards, twins, strict=True):
            twin.grad = shard.values.grad.clone()
        engine.update()
        for reference in references:
            reference.step()
    triples = zip(shards, twins, initial, strict=True)
    return [float((s.values - twin).norm() / (twin - old).norm()) for s, twin, old in triples]


def test_it_follows_pytorchs_muon(tiny):
    # Gradients of full rank: in a null space, the iteration would blow up rounding.
    values = tiny | LLAMA | MUON | {"gradient_clipping": 0, "num_kv_heads": 4, "head_dim": 16}
    [errors] = run_ranks(1, _errors_against_pytorch, values)
    assert max(errors) < 0.05  # PyTorch's iterates in bf16


@pytest.mark.parametrize(
    "keys",
    [
        layout(2, 2, 2, zero=1, sequence=True),
        *(pytest.param(layout(2, zero=zero), marks=pytest.mark.slow) for zero in (0, 2)),
        pytest.param(layout(2, 4, zero=3), marks=pytest.mark.slow),
    ],
)
def test_other_layouts_and_a_resume_on_one_process(tiny, tmp_path, keys):
    expected = column(train(tiny | LLAMA | MUON), "loss")
    values = named(tiny | LLAMA | MUON, tmp_path, "moved")
    train(values | keys | {"exit_interval": 6}, keys["num_gpus"])
    assert column(train(values), "loss") == pytest.approx(expected, abs=1e-4)


class Operators(TorchDispatchMode):
    """Calls of each operator, and the values that go into each collective."""

    def __init__(self):
        super().__init__()
        self.calls, self.sent = Counter(), Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.__name__.partition(".")[0].strip("_")
        self.calls[name] += 1
        if operator.namespace == "c10d":
            self.sent[name] += (args[1] if name == "alltoall_base" else args[0][0]).numel()
        return operator(*args, **kwargs or {})


def _updates(configs):
    """For each config, the weights' change in two steps on given gradients, and the last's work."""
    results = []
    for values, values_per_rank in configs:
        with mock.patch.object(muon_batches, "VALUES_PER_RANK", values_per_rank):
            engine, _ = start(values)
        shards = [shard for shard in engine.model.shards if shard.spec.role == "matrix"]
        for shard in engine.model.shards:
            shard.values.zero_()
        for step in range(2):
            for number, shard in enumerate(shards):
                generator = torch.Generator().manual_seed(2 * number + step)
                whole = torch.randn(shard.spec.shape, generator=generator)
                shard.values.grad = shard.fill(torch.empty_like(shard.values), whole.__getitem__)
            with Operators() as work:
                engine.optimizer.updaters[-1].step(*map(torch.tensor, (0.01, 1, 2.0, False)))
        held = sum(shard.values.numel() for shard in shards)
        results.append((blocks_of(engine, lambda s: s.values), work.calls, work.sent, held))
    return results


@pytest.mark.parametrize("shift", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_every_split_gives_one_processs_update(tiny, shift):
    # No layout divides the width or the layers evenly, and some ranks hold no row of a router.
    experts = {"moe_num_experts": 2, "moe_expert_interval": 2, "moe_expert_width": 5}
    values = tiny | LLAMA | MUON | experts | {"num_layers": 11}
    layouts = [
        layout(4, zero=0),
        layout(4, zero=1),
        layout(4, zero=3, zero_shard_size=2),
        layout(2, 2, zero=0),
        layout(2, 2, zero=1, expert_parallel_size=2),
        layout(1, 4),
    ]
    [[(expected, *_)]] = run_ranks(1, _updates, [(values, 1)])
    configs = [(values | keys, 1 if at % 2 else 2**24) for at, keys in enumerate(layouts, shift)]
    for config, ranks in zip(
        configs, zip(*run_ranks(4, _updates, configs), strict=True), strict=True
    ):
        actual = assemble([blocks for blocks, *_ in ranks])
        assert max(relative_errors(actual, assemble([expected])).values()) < 1e-5, config


def _updates_both_ways(values):
    [(expected, *_)] = _updates([(values, 2**24)])
    with mock.patch.object(muon_batches, "_WITHOUT_UNEVEN_ALL_TO_ALL", ("cpu",)):
        [(actual, calls, *_)] = _updates([(values, 2**24)])
    return actual, expected, calls["alltoall_base"]


def test_a_device_without_uneven_all_to_alls_gets_the_same_update(tiny):
    values = tiny | LLAMA | MUON | layout(2, 2, zero=1, num_layers=3)
    actual, expected, all_to_alls = zip(*run_ranks(4, _updates_both_ways, values), strict=True)
    assert not any(all_to_alls)
    assert max(relative_errors(assemble(actual), assemble(expected)).values()) == 0


def test_24_layers_take_two_all_to_alls_for_each_shape_and_send_only_own_rows(tiny):
    values = tiny | MUON | layout(4, zero=1, num_layers=24)
    for [(_, calls, sent, held)] in run_ranks(
        4, _updates, [(values, muon_batches.VALUES_PER_RANK)]
    ):
        assert sent == {"alltoall_base": 2 * held}
        assert calls["alltoall_base"] == 2 * 4
        assert calls["bmm"] + calls["baddbmm"] == 4 * 5 * 3  # shapes, iterations and matmuls
        assert calls["local_scalar_dense"] == 0


def test_it_resumes_bit_for_bit_in_half_precision(tiny, tmp_path):
    values = tiny | MUON | layout(data=2, zero=1, precision="bf16", train_iters=4)
    unbroken, broken = named(values, tmp_path, "unbroken"), named(values, tmp_path, "broken")
    train(unbroken, 2)
    train(broken | {"exit_interval": 2}, 2)
    train(broken, 2)
    assert_bit_equal(stored(broken["save"]), stored(unbroken["save"]))
