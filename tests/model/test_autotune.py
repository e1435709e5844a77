"""The choice of kernels by timing. Given times stand in for a GPU's."""

import json
import os
from unittest import mock

import pytest
import torch

from megatron.backends import backend_of
from megatron.config import Config
from megatron.errors import UserError
from megatron.fused_kernels import tuner
from megatron.model import Transformer, autotune
from megatron.model.ffn.mlp import Activation
from megatron.model.mixers.attention import backend
from megatron.model.norms import Norm
from megatron.mpu import Axis, Mesh
from megatron.mpu.mesh import new_host_axis
from megatron.storage.paths import RemotePath
from tests.model.mixers.test_attention_backend import MODEL, choose, pytorchs_own_order  # noqa: F401
from tests.support.harness import run_ranks
from tests.support.probes import LLAMA

CPU = torch.device("cpu")


def fastest(seconds, save=None, mesh=None, names=("a", "b", "c"), **keys):
    config = Config.from_values(MODEL | {"save": save and str(save)} | keys)
    return tuner.fastest("norm", names, seconds.__getitem__, config, mesh or Mesh(), CPU)


def _first_and_restarted(folder):
    rank, mesh = int(os.environ["RANK"]), Mesh(host=new_host_axis())
    seconds = [{"a": 1, "b": 3, "c": 2}, {"b": 4, "c": 9}][rank]
    first, restarted = fastest(seconds, folder, mesh), fastest({"a": 1, "b": 2}, folder, mesh)
    installed = ["abcd", "abc"][rank]  # The second host lacks a package.
    return first, restarted, fastest({"a": 2, "d": 1}, folder, mesh, installed)


def test_all_ranks_take_what_is_fastest_on_the_slowest_and_keep_it(tmp_path):
    assert run_ranks(2, _first_and_restarted, tmp_path) == [("b", "b", "b")] * 2
    assert json.loads((tmp_path / "kernels.json").read_text())["norm"]["seconds"] == {
        "b": 4,
        "c": 9,
    }


@pytest.mark.parametrize("change", ["layout", "torch", "card", b"", b"[1]", b'{"norm": 3}'])
def test_it_times_again_after_a_change_or_damage(tmp_path, monkeypatch, change):
    file = tmp_path / "kernels.json"
    assert fastest({"a": 1, "b": 2}, tmp_path) == "a"
    if change == "torch":
        monkeypatch.setattr(torch, "__version__", "9.0")
    elif change == "card":
        file.write_text(file.read_text().replace('"cpu"', '"NVIDIA A100"'))
    elif change != "layout":
        file.write_bytes(change)
    mesh = Mesh(data=Axis(0, 2)) if change == "layout" else Mesh()
    assert fastest({"a": 2, "b": 1}, tmp_path, mesh) == fastest({}, tmp_path, mesh) == "b"


@pytest.mark.parametrize("keys", [{"hidden_size": 96}, {"sliding_window_width": 4}])
def test_a_kernel_is_checked_again_for_another_model(tmp_path, keys):
    assert fastest({"a": 1, "b": 2}, tmp_path) == "a"
    assert fastest({"b": 2}, tmp_path, **keys) == "b"


def test_a_run_that_resumes_into_another_folder_keeps_its_kernels(tmp_path):
    (new := tmp_path / "new").mkdir()
    assert fastest({"a": 1, "b": 2}, tmp_path) == "a"
    assert fastest({"a": 2, "b": 1}, new, load=str(tmp_path)) == "a"
    assert fastest({"a": 2, "b": 1}, new) == "a"


def test_a_store_that_does_not_answer_only_costs_a_timing(monkeypatch, capsys):
    monkeypatch.setattr(RemotePath, "client", mock.Mock(side_effect=UserError("no network")))
    assert fastest({"a": 2, "b": 1}, "memory://run") == "b"
    assert "is not kept" in capsys.readouterr().err


def test_each_trial_is_compiled_for_its_own_fixed_shapes(monkeypatch):
    is_dynamic = []

    def record(graph, inputs):
        is_dynamic.append(any(isinstance(x, torch.SymInt) for x in inputs))
        return graph

    def seconds_of(operation, *given):
        if given[-1] == "triton":
            raise RuntimeError("no GPU")
        return real(operation, *given)

    real = autotune.seconds_of
    monkeypatch.setattr(autotune, "seconds_of", seconds_of)
    monkeypatch.setattr(
        type(backend_of("cpu")), "compile", lambda _, f: torch.compile(f, backend=record)
    )
    autotune._faster_kernels(Config.from_values(MODEL | LLAMA), Mesh(), CPU, compiled=True)
    assert is_dynamic == [False] * 3


def test_an_installed_flash_attention_joins_the_timing_and_stays_active_if_it_wins(monkeypatch):
    registry, handle = torch.nn.attention._registry, mock.Mock()
    monkeypatch.setitem(registry._FLASH_ATTENTION_IMPLS, "FA3", lambda: handle)
    monkeypatch.setattr(backend, "find_spec", lambda name: name == "flash_attn_interface")
    for time_with_it, name, active in [(0.5, "flash3", "FA3"), (2, "flash", None)]:
        times = {"FA3": time_with_it, None: 1}
        monkeypatch.setattr(
            tuner, "seconds_of", lambda *_, t=times: t[registry.current_flash_attention_impl()]
        )
        assert (choose(), registry.current_flash_attention_impl()) == (name, active)


@pytest.mark.parametrize(
    ("keys", "device", "compiled", "expected"),
    [
        ({}, "cuda", True, {Activation}),
        ({}, "cuda", False, {Activation}),
        ({}, "cpu", True, set()),
        ({"deterministic": True}, "cuda", True, set()),
        ({"deterministic": True}, "cuda", False, {Activation, Norm}),
        ({"precision": "fp8"}, "cuda", True, set()),
        ({"fused_kernels": ["norm"]}, "cuda", True, {Norm}),
    ],
)
def test_layers_get_the_triton_kernels_that_win(monkeypatch, keys, device, compiled, expected):
    def seconds_of(operation, *given):
        wins = operation.function.__name__ == "activation"
        return 1 if (given[-1] == "triton") == wins else 2

    monkeypatch.setattr(autotune, "seconds_of", seconds_of)
    monkeypatch.setattr(autotune, "choose_attention_backend", lambda *_: None)
    monkeypatch.setattr(autotune, "runs_triton", lambda _: True)
    config = Config.from_values(MODEL | keys)
    with torch.device("meta"):
        model = Transformer(config, 64, Mesh())
    with mock.patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        get_device_name=lambda _: "H100",
        empty_cache=mock.DEFAULT,
        reset_peak_memory_stats=mock.DEFAULT,
    ):
        autotune.select_kernels(model, config, Mesh(), torch.device(device), True, compiled)
    layers = [layer for layer in model.modules() if isinstance(layer, Activation | Norm)]
    assert {type(layer) for layer in layers if layer.fused} == expected
