"""Real XLA collectives on the CPU device, which exist only between the threads of one process.

Peers meet only inside one compiled program, and the process aborts when one has waited for 10
seconds. This leans on private parts of torch and torch-xla 2.9.
"""

import os
import threading

import torch
import torch.distributed as dist

from megatron.backends.xla import XlaBackend
from megatron.backends.xla_collectives import DeviceCollectives, IsolatedCollectives
from megatron.mpu import mesh
from tests.support.harness import TIMEOUT, run_ranks

_thread = threading.local()
_locks, _barriers = {}, {}


class ThreadBackend(XlaBackend):
    """Lets no stage wait inside a collective while another compiles."""

    def collectives(self, rank_lists, group, spans_stages):
        collectives = super().collectives(rank_lists, group, spans_stages)
        assert isinstance(collectives, IsolatedCollectives if spans_stages else DeviceCollectives)
        if spans_stages:
            alone = collectives._alone

            def when_all_are_ready(collective):
                self.cut_graph()
                dist.barrier(group)
                stage, _thread.stage = _thread.stage, None
                result = alone(collective)
                _thread.stage = stage
                return result

            collectives._alone = when_all_are_ready
        return collectives

    def connect(self, layout):
        own = mesh.Mesh.connect(layout, self)
        _thread.stage = own.pipe.rank
        _barriers.setdefault(_thread.stage, threading.Barrier(layout.world_size // layout.pipe))
        return own


def run_threads(devices, function, *args):
    """Each rank's `function(device, *args)`, with one thread and one XLA device for each."""
    return run_ranks(1, _in_threads, devices, function, args)[0]


def _in_threads(devices, function, args):
    os.environ.update(
        CPU_NUM_DEVICES=str(devices),
        XLA_THREAD_POOL_SIZE=str(4 * devices),  # so that all the devices can wait at once
        XLA_ENABLE_PARAM_ALIASING="0",  # or a launch may wait for its own end, holding the lock
    )
    import torch_xla
    import torch_xla.core.xla_model as xm
    import torch_xla.runtime as xr
    from torch.testing._internal.distributed import multi_threaded_pg
    from torch_xla._internal import pjrt

    launch, store = torch_xla._XLAC._xla_step_marker, dist.HashStore()

    def launch_in_turn(device, *args, wait, **options):
        """So that a thread finds the program that its peer has compiled."""
        xm.wait_device_ops(xm.xla_real_devices([device]))
        if _thread.stage is not None:  # on a busy host, a peer may still be tracing
            _barriers[_thread.stage].wait(TIMEOUT)
        with _locks.setdefault(_thread.stage, threading.Lock()):
            launch(device, *args, wait=False, **options)

    def rank():
        _thread.stage = None
        dist.init_process_group("threaded", None, None, devices, xr.global_ordinal(), store)
        torch.autograd.set_multithreading_enabled(False)
        return function(torch_xla.device(), *args)

    torch_xla._XLAC._xla_step_marker = launch_in_turn
    mesh.new_host_axis = lambda: mesh.ALONE  # gloo crashes when threads make groups at once
    multi_threaded_pg._install_threaded_pg()
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    results = pjrt._run_thread_per_device(0, 1, rank, pjrt.initialize_multiprocess)
    multi_threaded_pg._uninstall_threaded_pg()
    return [results[rank] for rank in range(devices)]
