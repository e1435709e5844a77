"""Whether a rank is working: its own heartbeats, and its agent's reading of `/proc`."""

import _thread
import faulthandler
import os
import signal
import sys
import time
import traceback
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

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
_PROC = Path("/proc")
# Above what an idle rank's threads and sockets come to.
_BUSY_SHARE = 0.05
_BUSY_BYTES_A_SECOND = 2**15
# A thread sleeps uninterruptibly in NVIDIA's driver too, and there a restart is the remedy.
_GPU_DRIVER_FUNCTIONS = ("os_acquire_", "nv_", "_nv", "uvm_")


class HeartbeatResponder:
    """A rank's side. It costs training nothing until the watchdog asks."""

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


class ProcessMonitor:
    def __init__(self, pid: int) -> None:
        self._folder = _PROC / str(pid)
        self.is_asked = False
        self.is_stepping = False
        self._latest = Heartbeat()
        self._has_answered = False
        self._counts = (time.monotonic(), 0, 0)

    def on_message(self, heartbeat: Heartbeat) -> None:
        self._latest, self._has_answered, self.is_asked = heartbeat, True, False

    @property
    def is_stopped(self) -> bool:
        return _status(self._folder)[:1] == ["T"]

    @property
    def waits_for_storage(self) -> bool:
        """Whether the rank is in the storage phase, or has a thread in uninterruptible sleep."""
        with suppress(OSError):
            threads = self._folder.glob("task/*")
            return self._latest.is_in_storage or any(map(_waits_for_disk, threads))
        return False

    def has_worked(self, ticks: int) -> bool:
        """Whether it worked since the last call. `ticks` is the CPU time of its whole session."""
        heartbeat = self._latest if self._has_answered else self._assumed_heartbeat()
        counts = (time.monotonic(), ticks, self._bytes_moved() + heartbeat.remote_bytes)
        self._has_answered = False
        seconds, used, moved = (now - then for now, then in zip(counts, self._counts, strict=True))
        if seconds >= 1:  # the counters are too coarse for less
            self._counts = counts
        computes = used >= _BUSY_SHARE * max(seconds, 1) * os.sysconf("SC_CLK_TCK")
        transfers = moved >= _BUSY_BYTES_A_SECOND * max(seconds, 1)
        return (
            not (heartbeat.is_watched and _PROC.is_dir())
            or heartbeat.has_progressed
            or (heartbeat.cpu_is_work and computes)
            or (heartbeat.io_is_work and transfers)
        )

    def _assumed_heartbeat(self) -> Heartbeat:
        """Stands in while native code holds the GIL: in a step, a launch on a full GPU queue."""
        latest = self._latest
        return replace(
            latest,
            is_watched=latest.is_watched or self.is_stepping,
            has_progressed=False,
            cpu_is_work=latest.compiles_natively or not (self.is_stepping or latest.uses_gpu),
        )

    def _bytes_moved(self) -> int:
        counts = _numbers(self._folder / "io")
        return sum(counts.get(name, 0) for name in ("rchar:", "wchar:", "read_bytes:"))


def ticks_by_session() -> Counter[int]:
    ticks: Counter[int] = Counter()
    for folder in _PROC.glob("[0-9]*"):
        if fields := _status(folder):
            ticks[int(fields[3])] += sum(map(int, fields[11:15]))
    return ticks


def out_of_memory_kills() -> int:
    """The number of out-of-memory kills on this host so far, by any limit."""
    return _numbers(_PROC / "vmstat").get("oom_kill", 0)


def _waits_for_disk(thread: Path) -> bool:
    if _status(thread)[:1] != ["D"]:
        return False
    with suppress(OSError):
        return not (thread / "wchan").read_text().startswith(_GPU_DRIVER_FUNCTIONS)
    return True


def _status(folder: Path) -> list[str]:
    """The fields of `stat` after the name."""
    with suppress(OSError):
        return (folder / "stat").read_bytes().rpartition(b")")[2].decode().split()
    return []


def _numbers(path: Path) -> dict[str, int]:
    with suppress(OSError):
        return {name: int(value) for name, value in map(str.split, path.read_text().splitlines())}
    return {}
