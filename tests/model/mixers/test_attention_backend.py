"""The choice is made only on a GPU. Here the CPU's one fused kernel and its fallback stand in."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.nn.attention import SDPBackend

from megatron.config import Config
from megatron.errors import UserError
from megatron.model.mixers.attention import backend
from megatron.model.mixers.attention.backend import causal_attention, choose_attention_backend
from megatron.mpu import Axis, Mesh
from tests.model.mixers.test_attention_core import CPU, needs_gpu

MODEL = {
    "num_layers": 1,
    "hidden_size": 512,
    "num_attention_heads": 8,
    "num_kv_heads": 4,
    "max_position_embeddings": 16,
    "train_micro_batch_size_per_gpu": 3,
}
ONE_RANK = Mesh()


@pytest.fixture(autouse=True)
def pytorchs_own_order():
    yield
    backend._preference.close()


def choose(device=CPU, training=True, mesh=ONE_RANK, **keys):
    return choose_attention_backend(Config.from_values(MODEL | keys), mesh, device, training)


def compiled_operators(device, dtype):
    graphs = []

    def record(graph, _):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    torch.compiler.reset()
    x = torch.randn(1, 2, 16, 64, device=device, dtype=dtype)
    torch.compile(causal_attention, backend=aot_autograd(fw_compiler=record))(x, x, x, 0.0)
    return graphs[0]


def test_auto_passes_over_kernels_that_cannot_run_and_draws_no_random_number():
    state = torch.get_rng_state()
    assert choose() == "flash"
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("quick", ["flash", "math"])
def test_the_fastest_goes_first_under_its_own_cache_key(monkeypatch, quick):
    kernels = {"flash": SDPBackend.FLASH_ATTENTION, "math": SDPBackend.MATH}
    monkeypatch.setattr(backend, "_KERNELS", kernels)
    monkeypatch.setattr(backend, "_trial", lambda *given: float(given[-1] != quick))
    assert choose() == quick
    assert torch._C._get_sdp_priority_order()[0] == int(kernels[quick])
    assert torch.compiler.config.cache_key_tag.endswith(quick)


@pytest.mark.parametrize(
    "keys", [{"deterministic": True}, {"attention_dropout": 0.1}, {"training": False}]
)
def test_nothing_is_timed_where_results_must_repeat(keys):
    assert choose(**keys) is None
    assert choose(**keys | {"attention_dropout": 0}, attention_backend="flash") == "flash"


def test_the_trial_has_this_ranks_shape(monkeypatch):
    shapes = set()

    def record(query, key, *others, **named):
        shapes.add((query.shape, key.shape))
        return causal_attention(query, key, *others, **named)

    monkeypatch.setattr(backend, "causal_attention", record)
    choose(mesh=Mesh(tensor=Axis(1, 2), context=Axis(0, 2)))
    assert shapes == {((3, 2, 16, 64), (3, 1, 16, 64))}


@pytest.mark.parametrize("name", ["cudnn", "flash3", "flash4"])
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the kernels to be missing")
def test_a_named_kernel_that_cannot_run_is_refused(name):
    with pytest.raises(UserError, match=f"attention_backend: {name} cannot run.*Use auto"):
        choose(attention_backend=name)


@needs_gpu
@pytest.mark.parametrize("name", ["auto", "cudnn", "flash"])
def test_the_choice_reaches_compiled_code_on_a_gpu(name):
    device = torch.device("cuda", torch.cuda.current_device())
    chosen = choose(device, precision="bf16", attention_backend=name).rstrip("34")
    assert f"_scaled_dot_product_{chosen}_attention" in compiled_operators(device, torch.bfloat16)
