"""Every schedule gives one process's gradients, losses and texts."""

import pytest
import torch

from megatron.config import Settings
from megatron.inference.decoding import Prompt, Sampling, continue_prompts
from megatron.inference.language_model import LanguageModel
from megatron.inference.loading import StoredModel
from megatron.inference.scoring import score_continuations
from megatron.tokenizer import build_tokenizer
from megatron.training.loop import train as train_here
from tests.engines.pipeline.helpers import SCHEDULES, WHOLE_BACKWARD, by_schedule
from tests.support.harness import column, read_metrics, run_ranks, train
from tests.support.probes import (
    GPT2,
    LLAMA,
    PYTHIA,
    _perturb,
    assert_same_step,
    first_step,
    first_steps,
    layout,
    start,
)

slow = pytest.mark.slow
RECOMPUTE = {"checkpoint_activations": True}
SINGLES = {"train_micro_batch_size_per_gpu": 1}
# The head costs several blocks, so it is a stage alone.
NARROW = {"hidden_size": 8, "num_attention_heads": 1, "num_layers": 4}
EXPERTS = LLAMA | {
    "num_layers": 4,
    "moe_num_experts": 4,
    "moe_top_k": 2,
    "moe_router_type": "topk",
    "moe_dense_layers": [0],
    "moe_aux_loss_coeff": 0.1,
}
CASES = {
    "experts": (EXPERTS, layout(data=2, pipe=2, zero=1, expert_parallel_size=2)),
    "experts-zero3": (EXPERTS, layout(data=2, pipe=2, zero=3, expert_parallel_size=2)),
    "context": (
        LLAMA | {"document_masking": True},
        layout(pipe=2, num_gpus=4, context_parallel_size=2, **RECOMPUTE),
    ),
    "hybrid-zero2": (GPT2, layout(data=4, pipe=2, zero=2, zero_shard_size=2, **SINGLES)),
    "selective": (LLAMA, layout(pipe=2, selective_recompute=True)),
    "tied": (GPT2 | {"hidden_dropout": 0.1, "num_layers": 5}, layout(pipe=2, **SINGLES)),
    "rpe-3-ranks": ({"pos_emb": "rpe", "num_layers": 6}, layout(pipe=3, **RECOMPUTE)),
    "head-alone": (PYTHIA | NARROW | {"train_batch_size": 14}, layout(pipe=3)),
    "3d": (LLAMA, layout(2, 2, 2, zero=1, sequence=True, **SINGLES)),
    "rpe-zero0": ({"pos_emb": "rpe", "num_layers": 4}, layout(data=2, pipe=2)),
    "rpe-zero2": ({"pos_emb": "rpe", "num_layers": 4}, layout(data=2, pipe=2, zero=2)),
    "head-alone-zero3": (GPT2 | NARROW, layout(data=2, pipe=2, zero=3, **RECOMPUTE)),
    "one-micro-batch": (GPT2, layout(pipe=2, train_micro_batch_size_per_gpu=8)),
    "tensor": (PYTHIA, layout(tensor=2, pipe=2, partition_activations=True, **RECOMPUTE)),
    "muon": (NARROW | {"optimizer": {"type": "Muon", "params": {"lr": 1e-3}}}, layout(pipe=3)),
}
QUICK = ["tied", "rpe-3-ranks", "head-alone", "rpe-zero2", "experts", "context"]


def assert_all_equal_one_process(values, keys, schedules, tolerance=1e-5):
    expected = first_step(values)
    steps = first_steps([values | keys | {"pipeline_schedule": name} for name in schedules])
    for schedule, actual in zip(schedules, steps, strict=True):
        print(schedule)
        assert_same_step(actual, expected, tolerance)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else slow) for name in CASES]
)
def test_gradients_and_evaluation(tiny, name):
    model, keys = CASES[name]
    schedules = SCHEDULES if keys["zero_optimization"]["stage"] < 2 else WHOLE_BACKWARD
    assert_all_equal_one_process(tiny | model, keys, schedules)


@slow
@pytest.mark.parametrize("chunks", [1, 3])
def test_other_counts_of_chunks(tiny, chunks):
    keys = layout(pipe=2, pipeline_chunks=chunks)
    assert_all_equal_one_process(tiny | {"num_layers": 6}, keys, ["interleaved", "zero_bubble"])


@slow
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 5e-2), ("fp16", 1e-2)])
def test_half_precision(tiny, precision, tolerance):
    keys = layout(data=2, pipe=2, zero=1, precision=precision)
    assert_all_equal_one_process(tiny, keys, SCHEDULES, tolerance)


def _train_on(values):
    """Each schedule has its own micro-batch size, so that their number changes too."""
    size = 2 ** (SCHEDULES.index(values["pipeline_schedule"]) % 3)
    train_here(Settings().updated(values | {"train_micro_batch_size_per_gpu": size}, "the test"))


def test_a_run_resumes_from_schedule_to_schedule_while_its_samples_grow(tiny, tmp_path):
    growth = {"total_curriculum_step": 12, "difficulty_step": 1}
    values = tiny | {"train_iters": 12, "hidden_dropout": 0.1, "num_layers": 4}
    values["curriculum_learning"] = {
        "enabled": True,
        "min_difficulty": 4,
        "schedule_config": growth,
    }
    expected = train(values | {"log_dir": str(tmp_path / "unbroken")})
    values |= layout(pipe=2, save=str(tmp_path / "save"), exit_interval=2)
    by_schedule(_train_on, values)
    actual = read_metrics(values["log_dir"])
    assert len(column(actual, "loss")) == 12
    for key in ("loss", "valid_loss", "grad_norm", "tokens"):
        assert column(actual, key) == pytest.approx(column(expected, key), abs=1e-4)


def _infer(model):
    prompts = [Prompt([5, 6, 7], 6, number=0), Prompt([8], 4, number=1), Prompt([9, 9], 5, 2)]
    texts = [result.tokens for result in continue_prompts(model, prompts, Sampling(temperature=1))]
    scores = score_continuations(model, [([5, 6], [7, 8, 9]), ([1], [2])])
    return texts, torch.tensor([score.log_probability for score in scores])


def _infer_between_steps(values):
    engine, batches = start(values, steps=2)
    _perturb(engine)
    model = LanguageModel(engine.model, build_tokenizer(engine.model.config.tokenizer))
    results = []
    for batch in batches:
        engine.accumulate(batch)
        engine.update()
        results.append(_infer(model))
    return results


def _infer_from_checkpoint(values):
    return [_infer(StoredModel.find(Settings().updated(values, "the test")).load())]


@pytest.mark.parametrize(
    ("function", "model", "keys"),
    [
        (_infer_between_steps, LLAMA, layout(pipe=2)),
        (_infer_from_checkpoint, LLAMA, layout(pipe=2)),
        pytest.param(_infer_between_steps, *CASES["3d"], marks=slow),
        pytest.param(_infer_between_steps, *CASES["context"], marks=slow),
        pytest.param(_infer_from_checkpoint, *CASES["experts"], marks=slow),
    ],
)
def test_generation_and_scoring(tiny, tmp_path, function, model, keys):
    values = tiny | model | {"save": str(tmp_path / "save"), "train_iters": 2}
    if function is _infer_from_checkpoint:
        train(values)
    [expected] = run_ranks(1, function, values)
    for ranks in by_schedule(function, values | keys).values():
        for actual in ranks:
            torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
