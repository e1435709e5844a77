"""The native torch-neuronx. CPU tensors stand in for the device's, under the device's rules."""

import os
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch._dynamo.backends.common import aot_autograd

from megatron import backends
from megatron.backends import trainium
from tests.backends.trainium.stand_in import aws_variables, note

_init_process_group, _new_group = dist.init_process_group, dist.new_group
_fused_adamw = torch._fused_adamw_


def _start_runtime(backend, **options):
    assert dict(pair.split(":") for pair in backend.split(",")) == {
        "cpu": "gloo",
        "neuron": "neuron",
    }
    cores = os.environ["NEURON_RT_VISIBLE_CORES"].split(",")
    assert len(cores) == int(os.environ["LOCAL_WORLD_SIZE"])
    note(core=cores[int(os.environ["LOCAL_RANK"])])
    _init_process_group("gloo", **options)


def _noting_new_group(ranks=None, *args, **options):
    note(group=ranks)
    return _new_group(ranks, *args, **options)


def _lower(graph, inputs):
    assert not any(isinstance(value, torch.SymInt) for value in inputs), "a dynamic shape"
    foreign = [node.target for node in graph.graph.nodes if str(node.target).startswith("deepy.")]
    assert not foreign, f"no lowering for {foreign}"
    note(lowered=len(graph.graph.nodes))
    return graph


def _unscaled_adamw(*args, grad_scale, found_inf, **options):
    assert grad_scale is None and found_inf is None, "AWS's kernel ignores these"
    _fused_adamw(*args, **options)


note(variables=aws_variables())
dist.init_process_group, dist.new_group = _start_runtime, _noting_new_group
torch._dynamo.register_backend(aot_autograd(fw_compiler=_lower), name="neuron")
torch._fused_adamw_ = _unscaled_adamw

_device_module = SimpleNamespace(
    manual_seed=lambda seed: torch.default_generator.manual_seed(seed),
    synchronize=lambda device=None: None,
    max_memory_allocated=lambda device=None: 2**30,
)
trainium.torch = SimpleNamespace(
    compile=torch.compile,
    float32=torch.float32,
    device={"neuron": torch.device("cpu")}.__getitem__,
    get_device_module={"neuron": _device_module}.__getitem__,
)
backends._BACKENDS["cpu"] = backends._BACKENDS["neuron"]
