"""A rank's heartbeats for the watchdog. They cost training nothing until it asks for one."""

import _thread
import faulthandler
import signal
import sys
import traceback

from megatron.launch.ipc.messages import Heartbeat
from megatron.runtime import heartbeat, launcher_events

STACK_SIGNAL = signal.SIGUSR2
_PROBE_SIGNAL = signal.SIGURG
# Our code states its phase with `heartbeat.phase`. These libraries start long work unasked, so
# they are found on the stack. `torch.compiler.reset` would drop PyTorch's compile callbacks.
_COMPILERS = (
    *("torch._dynamo.convert_frame", "torch._inductor.compile_fx", "triton.compiler"),
    "torch.utils.cpp_extension",
)
_LONG_IN_PYTHON, _LONG_IN_NATIVE_CODE = ("importlib._bootstrap",), ("numpy",)
_NATIVE_COMPILERS = {"torch_xla", "torch_neuronx"}


class HeartbeatResponder:
    def __init__(self, stacks_descriptor: int) -> None:
        faulthandler.register(STACK_SIGNAL, stacks_descriptor)
        # The main thread clears the probe as soon as it runs any Python. The handler is a
        # built-in, so that the compiler finds no frame to trace.
        self._probes: dict[int, object] = {}
        signal.signal(_PROBE_SIGNAL, self._probes.pop)

    def take(self) -> Heartbeat:
        """The heartbeat for the time since the last call. Call it from another thread."""
        runs_python = not self._probes
        self._probes[_PROBE_SIGNAL] = True
        _thread.interrupt_main(_PROBE_SIGNAL)  # no real signal: it cuts no system call short
        modules = {
            str(frame.f_globals.get("__name__"))
            for top in sys._current_frames().values()
            for frame, _ in traceback.walk_stack(top)
        }

        def is_inside(libraries: tuple[str, ...]) -> bool:
            return any(name.startswith(libraries) for name in modules)

        is_preparing = heartbeat.is_in("preparing") or is_inside(_COMPILERS)
        may_take_long = is_preparing or heartbeat.is_in("evaluating") or is_inside(_LONG_IN_PYTHON)
        is_looping = runs_python and heartbeat.is_overdue() and not may_take_long
        # A thread that waits for a GPU spins.
        uses_gpu = getattr(sys.modules.get("torch.cuda"), "is_initialized", bool)()
        cpu_is_work = not uses_gpu or is_preparing or is_inside(_LONG_IN_NATIVE_CODE)
        is_in_storage = heartbeat.is_in("storage")
        return Heartbeat(
            is_watched=launcher_events.activity.is_watched,
            has_progressed=runs_python and not is_looping,
            cpu_is_work=cpu_is_work and not is_looping,
            io_is_work=is_in_storage or not is_looping,
            is_in_storage=is_in_storage,
            remote_bytes=heartbeat.remote_bytes,
            uses_gpu=uses_gpu,
            compiles_natively=any(name in sys.modules for name in _NATIVE_COMPILERS),
        )
