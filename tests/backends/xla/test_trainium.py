"""Trainium's backend on real torch-xla. XLA's CPU device and fakes of AWS's packages stand in."""

import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from megatron import backends
from megatron.backends.trainium import TrainiumXlaBackend
from megatron.config import Layout, Settings
from megatron.engines.zero.xla import Zero1Masters
from megatron.model.mixers.attention.backend import causal_attention
from megatron.mpu import Mesh
from megatron.runtime.trainium import host
from megatron.training import loop
from tests.backends.trainium.stand_in import FAKES, environment, make_host, notes
from tests.backends.xla.runs import largest_difference
from tests.support.harness import column, read_metrics, run_ranks, run_script, train, write_config

SHORT = {"num_layers": 1, "train_iters": 4, "train_batch_size": 4}


def _move_to(root):
    host.ROOT, host.PJRT_DEVICE = root, "CPU"
    sys.path.insert(0, str(FAKES / "xla"))
    backends._BACKENDS["xla"] = TrainiumXlaBackend()
    return backends.select_backend("auto")


def _dummy_run_then_real_run(root, values):
    backend, settings = _move_to(root), Settings().updated(values, "the test")
    os.environ.update(NEURON_EXTRACT_GRAPHS_ONLY="1", NEURON_CC_FLAGS="-O1")
    loop.train(settings)
    collected, written = backend.compiled_graphs(), [*filter(Path.is_file, root.glob("run/**/*"))]
    os.environ["NEURON_EXTRACT_GRAPHS_ONLY"] = "0"
    loop.train(settings)
    # Or its collectives would return their inputs.
    assert sys.modules["torch_xla"]._XLAC._xla_get_replication_devices_count()
    return written, backend.compiled_graphs() - collected


def test_a_dummy_run_writes_nothing_and_collects_every_graph_of_the_real_one(base, tmp_path):
    root = make_host(tmp_path, "trn1.2xlarge", chips=1)
    values = base | SHORT | {"compile_cache": str(root / "cache"), "eval_interval": 2}
    expected = train(values | {"device": "cpu", "log_dir": str(root / "cpu")})
    values |= {"model_parallel_size": 2, "checkpoint_factor": 2}
    values |= {"log_dir": str(root / "run/logs"), "save": str(root / "run/save")}
    assert run_ranks(2, _dummy_run_then_real_run, root, values) == [([], 0)] * 2
    actual = read_metrics(root / "run/logs")
    assert largest_difference(column(actual, "loss"), column(expected, "loss")) < 1e-4
    for rank in range(2):
        [at_import] = notes(root, rank, "variables")
        assert at_import.items() >= {
            ("NEURON_RT_VISIBLE_CORES", str(rank)),
            ("NEURON_PJRT_WORLD_SIZE", "2"),
            ("NEURON_CC_FLAGS", "-O1 --model-type=transformer --auto-cast=none"),
            ("NEURON_COMPILE_CACHE_URL", str(root / "cache")),
            ("XLA_DISABLE_FUNCTIONALIZATION", "0"),
        }


def _one_update(root):
    backend = _move_to(root)
    device = backend.claim_device(0)
    Mesh.connect(Layout(), backend)
    weight = torch.nn.Parameter(torch.ones(2, 1, dtype=torch.bfloat16, device=device))
    masters = Zero1Masters({weight: torch.tensor([[3.0], [-1.0]]).to(device)}, [[0]])
    masters.tensors[0].sub_(masters.own_gradients()[0])
    masters.all_gather_weights()
    return weight.detach().cpu().tolist()


def test_zero_1_goes_through_awss_optimizer_with_its_clipping_off(tmp_path):
    root = make_host(tmp_path, "trn1.2xlarge", chips=1)
    assert run_ranks(1, _one_update, root) == [[[-2], [2]]]
    assert notes(root, 0, "zero1") == [[[0]]]


def _places(root, rank, layout):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    backend = _move_to(root)
    backend.claim_device(0)
    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=layout.world_size)
    with mock.patch("megatron.mpu.mesh.new_host_axis"):  # gloo would wait for the others
        mesh = Mesh.connect(layout, backend)
    return mesh.pipe.rank, mesh.data.rank, mesh.tensor.rank


@pytest.mark.parametrize(
    ("instance", "layout", "rank", "places"),
    [
        ("trn2.48xlarge", Layout(data=2, tensor=32, pipe=2), 64 + 48, (1, 0, 16)),
        pytest.param(
            "trn1.32xlarge", Layout(data=16, tensor=4), 32 + 17, (0, 9, 2), marks=pytest.mark.slow
        ),
    ],
)
def test_ranks_take_their_places_from_awss_groups(tmp_path, instance, layout, rank, places):
    assert run_ranks(1, _places, make_host(tmp_path, instance), rank, layout) == [places]


def _attention_errors(root, cases):
    device, errors = _move_to(root).claim_device(0), []
    for heads, length, dtype in cases:
        inputs = [torch.randn(1, count, length, 8).to(dtype) for count in (heads, heads // 2 or 1)]
        inputs.append(torch.randn_like(inputs[1]))
        exact = [x.float().clone().requires_grad_() for x in inputs]
        there = [x.to(device).requires_grad_() for x in inputs]
        expected = F.scaled_dot_product_attention(*exact, is_causal=True, enable_gqa=True)
        actual = causal_attention(*there, dropout=0.0)
        for output in (expected, actual):
            output.float().square().sum().backward()
        backends.xla_backend().cut_graph()
        pairs = [(actual, expected), *((a.grad, b.grad) for a, b in zip(there, exact, strict=True))]
        errors += [((a.cpu() - b).norm() / b.norm()).item() for a, b in pairs]
    return errors, backends.xla_backend().host_fallbacks()


def test_awss_flash_attention_gets_only_the_shapes_that_it_takes(tmp_path):
    root, half = make_host(tmp_path, "trn2.3xlarge", chips=1), torch.bfloat16
    cases = [(4, 2048, half), (1, 2048, half), (2, 64, half), (1, 2048, torch.float32)]
    [(errors, fallbacks)] = run_ranks(1, _attention_errors, root, cases)
    assert max(errors) < 2e-2
    assert (notes(root, 0, "flash"), fallbacks) == ([2, 1], [])


@pytest.mark.slow
def test_one_command_checks_a_host_against_the_cpu(base, tmp_path):
    root = make_host(tmp_path, "trn1.2xlarge", chips=1)
    config = write_config(tmp_path / "run.yml", base | SHORT | {"precision": "bf16"})
    result = run_script("deepy.py", "verify", config, "--fp32", env=environment(root, "xla"))
    assert "2 data x 1 tensor" in result.stdout, result.stderr
    assert "device: xla" in result.stdout
    assert result.returncode == 0, result.stderr
