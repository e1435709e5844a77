"""`param_groups` and independent decay: against `torch.optim`, on every layout, and resumed."""

import pytest
import torch

from megatron.config import Config
from megatron.diagnostics.assembly import relative_errors
from megatron.errors import UserError
from megatron.optim.groups import describe_groups
from tests.support.checkpoints import assert_bit_equal, named, stored
from tests.support.harness import run_ranks, train
from tests.support.probes import LLAMA, assemble, blocks_of, layout, start

GROUPS = [
    {"roles": "embedding", "lr": 0.02, "weight_decay": 0},
    {"roles": ["norm"], "lr_scale": 0.5, "weight_decay": 0.3},
    {"names": "block0.*", "frozen": True},
    {"names": "block0.*", "roles": "norm", "frozen": False},
    {"names": "block[12].mlp.*", "optimizer": {"type": "sgd", "momentum": 0.9}, "lr_scale": 3},
]
KEYS = LLAMA | {
    "param_groups": GROUPS,
    "optimizer": {"type": "adam", "params": {"lr": 0.01, "betas": [0.8, 0.9], "eps": 1e-4}},
    "lr_decay_style": "constant",
    "warmup": 0,
    "gradient_clipping": 0,
}
MUP = {"use_mup": True, "mup_base_hidden_size": 16, "mup_base_num_layers": 1}


def _reference(name, twin, independent):
    rate, decay = 0.01, 0.02
    if name.startswith("embedding"):
        rate, decay = 0.02, 0
    elif "norm" in name:
        rate, decay = 0.005, 0.03
    elif name.startswith("block0"):
        return None
    elif ".mlp." in name:
        return torch.optim.SGD([twin], 0.03, 0.9, weight_decay=decay / 0.03**independent)
    return torch.optim.AdamW([twin], rate, (0.8, 0.9), 1e-4, decay / rate**independent)


def _compare_with_pytorch(values):
    for independent in (False, True):
        engine, batches = start(values | {"independent_weight_decay": independent}, steps=3)
        twins = {shard: shard.values.clone() for shard in engine.model.shards}
        references = {s: _reference(s.name, twin, independent) for s, twin in twins.items()}
        for batch in batches:
            engine.accumulate(batch)
            for shard, reference in references.items():
                assert (shard.values.grad is None) == (reference is None)
                if reference:
                    twins[shard].grad = shard.values.grad.clone()
                    reference.step()
            engine.update()
        for shard, twin in twins.items():
            torch.testing.assert_close(shard.values, twin, atol=1e-6, rtol=0)
            assert bool(engine.optimizer.state_of(shard.values)) == bool(references[shard])


def test_each_group_steps_as_its_own_pytorch_optimizer(tiny):
    groups = [GROUPS[0], GROUPS[1] | {"weight_decay": 0.03}, *GROUPS[2:]]
    run_ranks(
        1, _compare_with_pytorch, tiny | KEYS | {"param_groups": groups, "weight_decay": 0.02}
    )


def _changes(configs):
    """For each config, the weights' change in three steps."""
    results = []
    for values in configs:
        engine, batches = start(values, steps=3)
        before = {shard: shard.values.clone() for shard in engine.model.shards}
        for batch in batches:
            engine.accumulate(batch)
            engine.update()
        results.append(blocks_of(engine, lambda s, before=before: s.values - before[s]))
    return results


EXPERTS = {"moe_num_experts": 4, "moe_router_type": "topk", "moe_shared_width": 16}
ON_MUON = {
    "optimizer": {"type": "muon", "params": {"lr": 0.01, "eps": 1e-4}},
    "param_groups": [
        {"names": ["block0.*.experts.*", "block1.*.router.*", "embedding.*"], "frozen": True},
        {"names": "block2.attention.*", "lr_scale": 2, "weight_decay": 1},
        {"names": "*.router.weight", "optimizer": "adam"},
    ],
}
SPLITS = [layout(2, zero=zero) for zero in (1, 2, 3)] + [
    layout(tensor=2, sequence=True),
    layout(pipe=2),
    layout(pipe=2, pipeline_schedule="zero_bubble"),
    layout(2, context_parallel_size=2),
]
DEEPSPEED = [layout(2, zero=zero, engine="deepspeed") for zero in (1, 2, 3)]


@pytest.mark.parametrize(
    ("keys", "layouts"),
    [
        (MUP, SPLITS),
        (MUP | EXPERTS | ON_MUON, [*SPLITS[1:5], layout(2, zero=1, expert_parallel_size=2)]),
        pytest.param(MUP, DEEPSPEED, marks=pytest.mark.slow),
    ],
)
def test_other_layouts_change_the_weights_as_one_process_does(tiny, keys, layouts):
    values = tiny | KEYS | keys
    [[expected]] = run_ranks(1, _changes, [values])
    by_rank = run_ranks(2, _changes, [values | split for split in layouts])
    for split, *ranks in zip(layouts, *by_rank, strict=True):
        assert max(relative_errors(assemble(ranks), assemble([expected])).values()) < 1e-3, split


def test_a_resume_is_exact_and_keeps_the_groups(tiny, tmp_path):
    values = tiny | KEYS | MUP | {"precision": "bf16", "train_iters": 4}
    unbroken, broken = named(values, tmp_path, "unbroken"), named(values, tmp_path, "broken")
    train(unbroken)
    train(broken | {"exit_interval": 2})
    with pytest.raises(UserError, match="param_groups is"):
        train(broken | {"param_groups": GROUPS[1:]})
    train(broken)
    assert_bit_equal(stored(broken["save"]), stored(unbroken["save"]))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"names": ["block0.*", "blok1.*"], "lr": 1}, "has the name blok1.*block0.input_layernorm"),
        ({"names": "mlp", "lr": 1}, "must match a whole name"),
        ({"roles": ["norm", "output"], "lr": 1}, "has the role output"),
        ({"roles": "embedding", "optimizer": "muon"}, "muon updates no parameter"),
        ({"names": "*", "frozen": True}, "nothing to train"),
        ({"lr": 1}, "roles or names"),
        ({"roles": "norm"}, "changes nothing"),
        ({"roles": "norm", "lr": 1, "lr_scale": 2}, "keep one"),
        ({"roles": "norm", "lr": 1, "frozen": True}, "cannot also set lr"),
        ({"roles": "norm", "optimizer": {"type": "sgd", "params": {"lr": 1}}}, "move lr out"),
        ({"roles": "norms", "lr": 1}, "'norm'"),
        ({"role": "norm", "lr": 1}, "Did you mean roles"),
    ],
)
def test_a_bad_group_is_refused(tiny, keys, message):
    with pytest.raises(UserError, match=message):
        list(describe_groups(Config.from_values(tiny | {"param_groups": [keys]}), 301))


def test_a_groups_optimizer_is_checked_against_the_device_and_keeps_secrets_out(tiny):
    optimizer = {"type": "torch.optim.SGD", "params": {"licence": "hunter2"}}
    values = tiny | {"param_groups": {"roles": "Norm", "optimizer": optimizer}}
    assert "hunter2" not in str(Config.from_values(values).resolved())
    with pytest.raises(UserError, match="xla does not work with optimizer"):
        Config.from_values(values | {"device": "xla"})


def test_independent_decay_refuses_a_coupled_value(tiny):
    with pytest.raises(UserError, match="by the learning rate"):
        Config.from_values(tiny | {"independent_weight_decay": True})
