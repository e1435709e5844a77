"""The start-up check and timing of the Triton kernels, on the real kernels."""

import pytest
import torch

from megatron.config import Config
from megatron.fused_kernels import tuner
from megatron.model.autotune import operations_of, seconds_of
from megatron.mpu import Mesh
from tests.fused_kernels.cases import DEVICE, needs_triton
from tests.support.probes import LLAMA, PYTHIA

pytestmark = needs_triton
MODEL = {
    "num_layers": 1,
    "hidden_size": 32,
    "num_attention_heads": 2,
    "max_position_embeddings": 2,
    "train_micro_batch_size_per_gpu": 1,
    "precision": "bf16",
}


@pytest.fixture(autouse=True)
def one_pass(monkeypatch):
    monkeypatch.setattr(tuner, "_PASSES", 1)
    monkeypatch.setattr(tuner, "_REPEATS", 1)


@pytest.mark.parametrize(
    ("keys", "compiled"),
    [(LLAMA, False), (PYTHIA, False), pytest.param(PYTHIA, True, marks=pytest.mark.slow)],
)
def test_each_kernel_passes_and_both_sides_are_timed(keys, compiled):
    config = Config.from_values(MODEL | keys)
    operations = operations_of(config.model, 1)
    assert list(operations) == ["norm", "rotary", "activation"]
    for operation in operations.values():
        for kernel in ("reference", "triton"):
            assert seconds_of(operation, config, Mesh(), torch.device(DEVICE), compiled, kernel) > 0


def test_a_wrong_gradient_fails_the_check(monkeypatch):
    from megatron.fused_kernels import rotary_triton

    rotate, config = rotary_triton.rotate, Config.from_values(MODEL | LLAMA)
    monkeypatch.setattr(rotary_triton, "rotate", lambda *given: rotate(*given[:3], False))
    operation = operations_of(config.model, 1)["rotary"]
    with pytest.raises(tuner.WrongResultError):
        seconds_of(operation, config, Mesh(), torch.device(DEVICE), False, "triton")
