"""FP8, selective recomputation, recorded passes and the compile cache."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megatron.config import Config
from megatron.errors import UserError
from megatron.mpu.linear import linear
from tests.engines.test_split_is_real import Traffic, _activation_bytes
from tests.support.harness import column, run_ranks, train
from tests.support.probes import (
    GPT2,
    LLAMA,
    PYTHIA,
    assert_same_step,
    first_step,
    first_steps,
    layout,
    start,
)

slow = pytest.mark.slow
ON_GPU = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
)
SELECTIVE = {"selective_recompute": True}


def _rounded(x, dtype):
    """An independent FP8: scale the largest value to the format's largest, round, scale back."""
    scale = torch.finfo(dtype).max / x.abs().max()
    return (x * scale).to(dtype).double() / scale


@pytest.mark.parametrize("device", ["cpu", ON_GPU])
@pytest.mark.parametrize("size", [1e-6, 1, 1e4])
def test_fp8_products_are_those_of_the_rounded_factors(device, size):
    torch.manual_seed(0)
    shapes = [(32, 48), (64, 48), (32, 64)]
    x, weight, gradient = (size * torch.randn(shape, device=device) for shape in shapes)
    y = linear(x.requires_grad_(), weight.requires_grad_(), in_fp8=True)
    actual = [y, *torch.autograd.grad(y, (x, weight), gradient)]
    x, weight = (_rounded(t.detach(), torch.float8_e4m3fn) for t in (x, weight))
    gradient = _rounded(gradient, torch.float8_e5m2)
    for got, wanted in zip(actual, [x @ weight.T, gradient @ weight, gradient.T @ x], strict=True):
        assert (got - wanted).norm() < 2e-3 * wanted.norm()


def _fp8_products(configs):
    counts = []
    for values in configs:
        engine, [batch] = start(values)
        with Traffic() as traffic:
            engine.accumulate(batch)
        # The third matmul, for the weight's gradient, is inside an operator of ours.
        counts.append(traffic.calls["scaled_mm"] / 2 / len(batch.tokens) / values["num_layers"])
    return counts


def test_fp8_converts_the_layers_that_fit_and_only_when_asked(tiny):
    variants = [
        {"precision": "fp8"},
        {"precision": "bf16", "te_fp8_mha": True},
        {"precision": "fp8", "mlp_width": 43},
        {"precision": "bf16", "te_mha": True, "te_columnparallel": True, "te_fp8_wgrad": True},
    ]
    assert run_ranks(1, _fp8_products, [tiny | keys for keys in variants]) == [[4, 4, 2, 0]]


@pytest.mark.parametrize(
    "keys",
    [
        layout(data=2, tensor=2, zero=1, sequence=True),
        pytest.param(layout(data=2, zero=3), marks=slow),
        pytest.param(layout(compile=True), marks=slow),
        pytest.param(layout(pipe=2, pipeline_schedule="zero_bubble"), marks=slow),
    ],
)
def test_fp8_gradients_are_close(tiny, keys):
    values = tiny | PYTHIA | {"num_layers": 4}
    assert_same_step(first_step(values | keys | {"precision": "fp8"}), first_step(values), 0.25)


@slow
@pytest.mark.parametrize("device", ["cpu", ON_GPU])
def test_fp8_trains_to_within_a_hundredth_of_bf16(tiny, tmp_path, device):
    values = tiny | PYTHIA | {"train_iters": 200, "eval_interval": 200, "eval_iters": 8}
    values |= {"train_micro_batch_size_per_gpu": 8, "device": device}
    bf16, fp8 = (
        column(train(values | {"precision": name, "log_dir": str(tmp_path / name)}), "valid_loss")
        for name in ("bf16", "fp8")
    )
    assert fp8 != bf16 and fp8 == pytest.approx(bf16, rel=0.01)


@pytest.mark.parametrize(
    "keys",
    [
        GPT2 | layout(tensor=2, sequence=True, hidden_dropout=0.1, attention_dropout=0.1),
        pytest.param(LLAMA | layout(tensor=2, sequence=True, compile=True), marks=slow),
        pytest.param(
            GPT2 | layout(data=2, zero=3, compile=True, attention_dropout=0.1), marks=slow
        ),
        pytest.param(LLAMA | layout(data=2, moe_num_experts=4, expert_parallel_size=2), marks=slow),
        pytest.param(LLAMA | layout(moe_num_experts=4, compile=True), marks=slow),
    ],
)
def test_selective_recomputation_changes_no_gradient(tiny, keys):
    assert_same_step(*first_steps([tiny | keys | SELECTIVE, tiny | keys | {"compile": False}]))


def _cost(values):
    engine, [batch] = start(values)
    with FlopCounterMode(display=False) as counter:
        engine.accumulate(batch)
    return counter.get_total_flops(), _activation_bytes(values)


def test_selective_recomputation_saves_memory_and_repeats_no_product(tiny):
    values = tiny | LLAMA | {"max_position_embeddings": 128, "mlp_width": 96}
    [plain], [selective] = (run_ranks(1, _cost, values | keys) for keys in ({}, SELECTIVE))
    assert selective[0] == plain[0]
    assert selective[1] < 0.7 * plain[1]


@pytest.mark.parametrize("device", ["cpu", ON_GPU])
def test_a_recorded_pass_trains_as_a_plain_one_does(tiny, tmp_path, device):
    """On a CPU nothing is recorded: the pass runs again on the same fixed inputs."""
    growing = {"difficulty": [8, 16], "max_step": [3]}
    values = tiny | PYTHIA | {"device": device, "compile": device == "cuda"}
    values["curriculum_learning"] = {
        "enabled": True,
        "schedule_type": "fixed_discrete",
        "schedule_config": growing,
    }
    plain = train(values | {"log_dir": str(tmp_path / "plain")})
    ranks = 2 if device == "cpu" else 1
    recorded = train(values | layout(data=ranks, zero=1, cuda_graphs=True), ranks)
    assert column(recorded, "loss") == pytest.approx(column(plain, "loss"), abs=1e-4)


def test_a_pass_that_cannot_be_recorded_is_refused_by_name(tiny):
    with pytest.raises(UserError, match="cuda_graphs does not work with hidden_dropout"):
        Config.from_values(tiny | {"cuda_graphs": True, "hidden_dropout": 0.1})


def _cache_use(values):
    engine, [batch] = start(values)
    engine.accumulate(batch)
    counts = torch._dynamo.utils.counters["aot_autograd"]
    return counts["autograd_cache_miss"], counts["autograd_cache_hit"]


@slow
def test_a_second_start_compiles_nothing(tiny, tmp_path):
    values = tiny | {"compile": True, "compile_cache": str(tmp_path / "cache")}
    assert [run_ranks(1, _cache_use, values)[0] for _ in range(2)] == [(1, 0), (0, 1)]
    assert list((tmp_path / "cache").rglob("*.so"))
