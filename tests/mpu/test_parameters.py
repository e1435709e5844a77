"""A plugin's parameters and state: initial values, gradients, rates, saving, and mistakes."""

import math

import pytest
import torch

from megatron import api
from megatron.checkpoint import load_weights, open_checkpoint
from megatron.config import Config
from megatron.diagnostics import assembly
from megatron.engines import ShardedModel
from megatron.errors import UserError
from megatron.mpu import Axis, Mesh
from tests.support.checkpoints import assert_bit_equal, attempts, named, stored
from tests.support.harness import run_ranks, train
from tests.support.probes import assemble, layout, start
from tests.training.callbacks.test_bad_steps import ROLLBACK, events, spiky  # noqa: F401

PLUGIN = {"plugins": ["tests.mpu.plugin_parameters"], "feed_forward": "declared", "num_layers": 2}
CONSTANT_RATE = {"warmup": 0, "lr_decay_style": "constant", "gradient_clipping": 0}
OFFSET = "block1.mlp.offset"


def build(values, mesh=None):
    config = Config.from_values(values)
    model = ShardedModel(config, 64, mesh or Mesh(), torch.device("cpu"), training=False)
    model.initialize()
    return model


def values_of(model):
    return assembly.held_blocks(model.shards + model.state_shards, lambda shard: shard.values)


def _two_steps(configs):
    """For each config: the initial values, the first gradients, and the values after two steps."""
    results = []
    for values in configs:
        engine, batches = start(values, steps=2)
        initial, gradients = values_of(engine.model), None
        for batch in batches:
            engine.accumulate(batch)
            trained = engine.model.trained_shards
            gradients = gradients or assembly.held_blocks(trained, lambda shard: shard.values.grad)
            engine.update()
        results.append((initial, gradients, values_of(engine.model)))
    return results


def two_steps(configs, ranks):
    by_config = zip(*run_ranks(ranks, _two_steps, configs), strict=True)
    return [list(map(assemble, zip(*by_rank, strict=True))) for by_rank in by_config]


@pytest.mark.parametrize(
    "layouts",
    [
        [layout(tensor=2, sequence=True), layout(tensor=2), layout(2, zero=1), layout(2, zero=3)],
        pytest.param(
            [layout(pipe=2), layout(2, zero=2), layout(tensor=2, sequence=True, compile=True)],
            marks=pytest.mark.slow,
        ),
        pytest.param(
            [layout(2, zero=stage, engine="deepspeed") for stage in (2, 3)], marks=pytest.mark.slow
        ),
    ],
)
def test_every_layout_gives_one_processs_values_gradients_and_state(tiny, layouts):
    # A large eps, or Adam would blow up the rounding of gradients that are zero in theory.
    values = tiny | PLUGIN | {"optimizer": {"type": "Adam", "params": {"lr": 0.01, "eps": 1e-4}}}
    [(initial, gradients, final)] = two_steps([values], 1)
    assert not torch.equal(final[OFFSET], initial[OFFSET])
    for keys, actual in zip(layouts, two_steps([values | k for k in layouts], 2), strict=True):
        assert_bit_equal(actual[0], initial)
        assert max(assembly.relative_errors(actual[1], gradients).values()) < 1e-5, keys
        assert max(assembly.relative_errors(actual[2], final).values()) < 1e-4, keys


def test_initial_values_follow_their_declarations(tiny):
    generator = torch.get_rng_state()
    values = assemble([values_of(build(tiny | PLUGIN))])
    assert torch.equal(torch.get_rng_state(), generator)
    mlp = {name.removeprefix("block0.mlp."): tensor for name, tensor in values.items()}
    assert mlp["scalar"].tolist() == [0.5]
    assert 0 < mlp["gain"].min() < mlp["gain"].max() < math.log(16)
    assert not torch.equal(mlp["gain"], values["block1.mlp.gain"])
    assert float(mlp["cube"].std()) == pytest.approx(math.sqrt(2 / (3 + 32 * 5)), rel=0.15)
    assert float(mlp["plain.0.weight"].abs().max()) == pytest.approx(32**-0.5, rel=0.05)
    assert (mlp["plain.1.weight"] == 1).all()


def _errors_against_pytorch(configs):
    scales = {"down.weight": 3, "down.bias": 3, "gain": 0.25}
    decayed = ("plain.0.weight", "up.weight", "down.weight", "scalar")
    errors = []
    for values in configs:
        engine, batches = start(values, steps=2)
        shards = {s.name.removeprefix("block0.mlp."): s for s in engine.model.shards}
        twins = {name: s.values.clone() for name, s in shards.items() if name != s.name}
        initial, references = {name: twin.clone() for name, twin in twins.items()}, []
        for name, twin in twins.items():
            keys = {"lr": 0.01 * scales.get(name, 1), "weight_decay": 5.0 * (name in decayed)}
            kind = getattr(torch.optim, values["optimizer"]["type"])
            if kind is torch.optim.Muon and name in ("up.weight", "down.weight"):
                keys["adjust_lr_fn"] = "match_rms_adamw"
            elif kind is torch.optim.Muon:
                kind = torch.optim.AdamW
            references.append(kind([twin], **keys))
        for batch in batches:
            engine.accumulate(batch)
            for name, twin in twins.items():
                twin.grad = shards[name].values.grad.normal_().clone()
            engine.update()
            for reference in references:
                reference.step()
        changes = {name: shards[name].values - initial[name] for name in twins}
        expected = {name: twin - initial[name] for name, twin in twins.items()}
        errors.append(max(assembly.relative_errors(changes, expected).values()))
    return errors


def test_each_parameter_gets_its_own_rate_and_decay(tiny):
    values = tiny | PLUGIN | CONSTANT_RATE | {"lr": 0.01, "weight_decay": 5.0}
    configs = [values | {"optimizer": {"type": name}} for name in ("AdamW", "SGD", "Muon")]
    [(adamw, sgd, muon)] = run_ranks(1, _errors_against_pytorch, configs)
    assert max(adamw, sgd) < 1e-4
    assert muon < 0.05  # PyTorch's iterates in bf16


def test_state_stays_in_fp32_resumes_exactly_and_loads_for_inference(tiny, tmp_path):
    values = tiny | PLUGIN | {"precision": "bf16", "train_iters": 4}
    unbroken, broken = (named(values, tmp_path, name) for name in ("unbroken", "broken"))
    keys = layout(2, zero=3)
    runs = [unbroken | keys, broken | keys | {"exit_interval": 2}, broken | keys]
    assert "error" not in str(run_ranks(2, attempts, *runs))
    saved = stored(broken["save"])
    assert_bit_equal(saved, stored(unbroken["save"]))
    assert not torch.equal(saved[OFFSET], saved[OFFSET].bfloat16().float())

    loaded = api.load(broken["save"], plugins=PLUGIN["plugins"], precision="bf16", device="cpu")
    state = {shard.name: shard.values for shard in loaded._model.model.state_shards}
    assert torch.equal(state[OFFSET], saved[OFFSET])

    checkpoint, config = open_checkpoint(broken["save"]), Config.from_values(values)
    mesh, cpu = Mesh(tensor=Axis(1, 2)), torch.device("cpu")
    second_rank = ShardedModel(config, checkpoint.vocab_size, mesh, cpu, training=False)
    load_weights(second_rank, checkpoint.tensors(config.model))
    assert torch.equal(second_rank.module.blocks[1].mlp.offset, saved[OFFSET][16:])


def test_lora_adapts_what_the_layer_names_and_freezes_the_rest(tiny):
    config = Config.from_values(tiny | PLUGIN | {"lora_rank": 2, "lora_targets": ["up"]})
    model = ShardedModel(config, 64, Mesh(), torch.device("cpu"), training=True)
    expected = {f"block{index}.mlp.up.lora.up.{factor}" for index in (0, 1) for factor in "ab"}
    assert {shard.name for shard in model.trained_shards} == expected


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("parameter", "the parameter block0.mlp.extra is not declared"),
        ("linear", "the parameter block0.mlp.extra.weight is not declared.*mpu.replicate"),
        ("buffer", 'the buffer block0.mlp.extra is not declared.*role="state"'),
        ("written", "block0.mlp.up.weight was written to"),
        ("axis", "every tensor rank holds all of block0.mlp.extra"),
        ("scheme", "block0.mlp.gain has the unknown init kaiming"),
        ("unseeded", "the init function of block0.mlp.gain"),
        ("unfilled", "the init function of block0.mlp.gain"),
        ("role", "the role matrix needs two dimensions"),
    ],
)
def test_an_authors_mistake_is_refused_by_name(tiny, mistake, message):
    values = tiny | PLUGIN | {"feed_forward": {"type": "declared", "mistake": mistake}}
    with pytest.raises(UserError, match=message):
        build(values, Mesh(tensor=Axis(0, 2)))


@pytest.mark.slow
def test_a_rollback_restores_the_state(spiky, tmp_path):  # noqa: F811
    values = spiky | PLUGIN | {"num_layers": 1}
    rolled = named(values, tmp_path, "rolled") | ROLLBACK | {"checkpoint_factor": 6}
    train(rolled)
    [(_, first), (_, restored)] = events(rolled)
    assert restored > 0
    phases = [{"step": first, "skip_steps": 11}]
    by_hand = named(values, tmp_path, "by-hand") | {"data_phases": phases}
    train(by_hand)
    assert_bit_equal(stored(rolled["save"]), stored(by_hand["save"]))
