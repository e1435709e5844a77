"""Tasks, with and without LoRA, beside the features that were built for language models."""

import pytest

from megatron.diagnostics import assembly
from megatron.mpu.startup import world_size
from megatron.training.starting import build_engine
from tests.support.harness import run_ranks
from tests.support.probes import GPT2, LLAMA, assemble, layout
from tests.tasks.helpers import data_keys, planned

LORA = {"lora_rank": 3}
EXPERTS = {"moe_num_experts": 4, "moe_router_type": "topk", "moe_expert_interval": 1}
SPARSE = {"attention_config": [[["bigbird", "local"], 2]], "sparsity_config": {"block": 4}}
IN_FP16 = {"precision": "fp16", "fp16": {"loss_scale": 16}}
ZERO_3, SEQUENCE = layout(data=2, zero=3), layout(tensor=2, sequence=True)
STRIPED = layout(context_parallel_size=2) | {"num_gpus": 2}
ZBV = layout(pipe=2, pipeline_schedule="zbv")
CASES = [
    ("pairs", LLAMA | EXPERTS, layout(data=2, zero=1, expert_parallel_size=2)),
    ("pairs", LLAMA | EXPERTS | LORA, ZERO_3 | {"checkpoint_activations": True}),
    ("single", LLAMA | EXPERTS | {"moe_jitter_eps": 0.1}, SEQUENCE),
    ("single", LLAMA | SPARSE, STRIPED),
    ("pairs", LLAMA | LORA | {"sliding_window_width": 3}, STRIPED),
    ("pairs", {"pos_emb": "alibi", "hidden_dropout": 0.2} | LORA, ZBV),
    ("multi", {"pos_emb": "rpe"}, layout(pipe=2, pipeline_schedule="dualpipev")),
    ("pairs", GPT2 | {"hidden_dropout": 0.2}, SEQUENCE | {"selective_recompute": True}),
    ("value", LLAMA | {"optimizer": {"type": "Muon", "params": {"lr": 1e-3}}}, ZERO_3),
    ("single", GPT2 | LORA, layout(pipe=2, pipeline_schedule="zero_bubble") | IN_FP16),
    ("single", LLAMA | LORA, ZERO_3 | IN_FP16),
]


def _two_steps(values):
    """The gradients of the first, and the loss of the second."""
    run = planned(values, world_size())
    engine = build_engine(run)
    assembly.perturb(engine.model.shards)
    batches = run.training_batches(engine.model)
    engine.accumulate(next(batches))
    scale = engine.gradient_scale
    blocks = assembly.held_blocks(engine.model.trained_shards, lambda s: s.values.grad / scale)
    engine.update()
    engine.accumulate(next(batches))
    return blocks, float(engine.update().loss)


def _steps(configs):
    return list(map(_two_steps, configs))


def test_two_ranks_give_the_gradients_and_the_next_loss_of_one(small, tmp_path):
    alone = [small | {"num_layers": 4} | data_keys(k, tmp_path) | model for k, model, _ in CASES]
    split = [values | keys for values, (*_, keys) in zip(alone, CASES, strict=True)]
    [expected], by_rank = run_ranks(1, _steps, alone), run_ranks(2, _steps, split)
    for values, (blocks, loss), *answers in zip(split, expected, *by_rank, strict=True):
        tolerance = 3e-2 if "fp16" in values else 1e-4
        gradients = assemble([answer[0] for answer in answers])
        errors = assembly.relative_errors(gradients, assemble([blocks]))
        assert max(errors.values()) < tolerance, (values, errors)
        assert answers[0][1] == pytest.approx(loss, rel=10 * tolerance), values
