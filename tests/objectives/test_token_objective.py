"""Token-level losses from a plugin: their gradients on every axis, and their mistakes."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from megatron.backends import backend_of
from megatron.diagnostics import assembly
from megatron.errors import UserError
from tests.model.test_variants import reference_logits
from tests.support.harness import run_ranks
from tests.support.probes import GPT2, PYTHIA, assemble, blocks_of, layout, start

PLUGINS = {"plugins": [str(Path(__file__).with_name("plugin.py"))]}
Z_LOSS = 0.01
TWO_RANKS = [
    (GPT2, layout(tensor=2)),
    (PYTHIA, layout(tensor=2, sequence=True)),
    (GPT2, layout(context_parallel_size=2) | {"num_gpus": 2}),
    (GPT2, layout(pipe=2)),
    (PYTHIA, layout(pipe=2, pipeline_schedule="zbv")),
    (PYTHIA, layout(data=2, zero=1)),
    (GPT2, layout(data=2, zero=3)),
]


def _step(values):
    engine, [batch] = start(values)
    batch = replace(batch, labels=batch.labels.masked_fill(batch.labels % 5 == 0, -1))
    assembly.perturb(engine.model.shards)
    weights = blocks_of(engine, lambda shard: shard.values.clone())
    validation = engine.evaluate_metrics([batch])
    engine.accumulate(batch)
    gradients = blocks_of(engine, lambda shard: shard.values.grad.clone())
    result = engine.update()
    training = {name: float(v) for name, v in {"loss": result.loss, **result.metrics}.items()}
    return gradients, training, validation, weights, batch, engine.model.config.resolved()


def _steps(configs):
    type(backend_of("cpu")).logits_per_chunk = 1  # the smallest chunks, of 64 tokens
    return list(map(_step, configs))


def reference(weights, batch, keys):
    """`Everything` and the z-loss from the whole logits, in fp64."""
    weights = {name: value.double().requires_grad_() for name, value in assemble([weights]).items()}
    logits = reference_logits(keys, weights, batch.tokens.flatten(0, 1))
    scored = batch.labels.flatten(0, 1) >= 0
    logits, labels = logits[scored], batch.labels.flatten(0, 1)[scored]
    entropy = torch.distributions.Categorical(logits=logits).entropy()
    weight, log_sum = 1 + labels % 3, logits.logsumexp(-1)
    losses = weight * F.cross_entropy(logits, labels, reduction="none", label_smoothing=0.25)
    losses = losses - 0.3 * entropy + 0.01 * scored.nonzero()[:, 1] * log_sum
    ((losses + Z_LOSS * log_sum**2).sum() / weight.sum()).backward()
    values = {
        "loss": losses,
        "cross_entropy": F.cross_entropy(logits, labels, reduction="none"),
        "entropy": entropy,
        "accuracy": (logits.argmax(-1) == labels).double(),
    }
    means = {name: (value.sum() / weight.sum()).item() for name, value in values.items()}
    return {name: value.grad.float() for name, value in weights.items()}, means


def test_every_layout_gives_the_gradients_and_metrics_of_the_whole_logits(tiny):
    values = tiny | PLUGINS | {"task": {"type": "everything", "smoothing": 0.25}}
    values |= {"logit_z_loss": Z_LOSS, "max_position_embeddings": 48}
    [alone] = run_ranks(1, _steps, [values | GPT2, values | PYTHIA])
    by_rank = run_ranks(2, _steps, [values | model | keys for model, keys in TWO_RANKS])
    expected = [reference(*answer[3:]) for answer in alone]
    cases = [(GPT2, {}), (PYTHIA, {}), *TWO_RANKS]
    for (model, keys), answers in zip(
        cases, [*zip(alone), *zip(*by_rank, strict=True)], strict=True
    ):
        gradients, means = expected[model is PYTHIA]
        errors = assembly.relative_errors(assemble([each[0] for each in answers]), gradients)
        assert max(errors.values()) < 1e-4, (keys, errors)
        for _, training, validation, *_ in answers:
            assert training == pytest.approx(means, rel=1e-5), keys
            assert validation == pytest.approx(means, rel=1e-5), keys


def _gradients(configs):
    results = []
    for values in configs:
        engine, [batch] = start(values)
        assembly.perturb(engine.model.shards)
        engine.accumulate(batch)
        scale, shards = engine.gradient_scale, engine.model.trained_shards
        results.append(assembly.held_blocks(shards, lambda s, by=scale: s.values.grad / by))
        engine.update()
    return results


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"lora_rank": 2},
        {"precision": "fp16", "fp16": {"loss_scale": 64}},
        {"precision": "bf16", "document_masking": True, "checkpoint_activations": True},
        {"moe_num_experts": 4, "moe_router_type": "topk", "expert_parallel_size": 2},
        {"engine": "deepspeed"},
        {"engine": "deepspeed", "zero_optimization": {"stage": 3}},
    ],
)
def test_cross_entropy_as_a_token_loss_gives_the_fused_gradients(tiny, keys):
    if "engine" in keys and not find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed")
    values = tiny | PLUGINS | layout(data=2, zero=1) | keys
    by_rank = run_ranks(2, _gradients, [values | {"task": "unfused"}, values])
    errors = assembly.relative_errors(*map(assemble, zip(*by_rank, strict=True)))
    assert max(errors.values()) < (3e-2 if "precision" in keys else 1e-5), errors


def _refusals(configs):
    messages = []
    for values in configs:
        with pytest.raises(UserError) as caught:
            engine, [batch] = start(values)
            engine.accumulate(batch)
        messages.append(str(caught.value))
    return messages


def test_mistakes_are_named(tiny):
    cases = [
        ({"task": {"type": "faulty", "mistake": "mean"}}, "Do not sum or average it"),
        ({"task": {"type": "faulty", "mistake": "metric"}}, "'undeclared'], but declares"),
        ({"task": {"type": "rescaled", "wraps": True}}, "changes the total of head.loss"),
        ({"task": {"type": "rescaled", "wraps": False}}, "must return a Loss"),
        ({"task": {"type": "everything", "smothing": 1}}, "unknown key task.smothing"),
        ({"task": {"type": "everything", "head": "embedding"}}, "always has the head lm"),
        ({"task": "everythin"}, "unknown task everythin"),
        ({"task": "everything", "cuda_graphs": True}, "does not work with task: everything"),
    ]
    [messages] = run_ranks(1, _refusals, [tiny | PLUGINS | keys for keys, _ in cases])
    for (_, expected), message in zip(cases, messages, strict=True):
        assert expected in message
