"""Worker processes that give their results in order, and do not outlive their parent."""

import multiprocessing
import os
import pickle
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from itertools import cycle
from typing import Any, NamedTuple, TypeVar

from megatron.errors import UserError

TASKS_PER_WORKER = 3  # in flight: enough to keep a worker busy, few enough to bound the memory
SLOT_BYTES = 3 << 19

Task = TypeVar("Task")
Result = TypeVar("Result")


class _SharedPickle(NamedTuple):
    """A pickle in a slot of shared memory. Pipes are slow, so they take only what does not fit."""

    slot: int
    size: int
    overflow: bytes

    @classmethod
    def pack(cls, value: object, memory: memoryview, slot: int) -> "_SharedPickle":
        content = memoryview(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
        size = min(len(content), SLOT_BYTES)
        memory[slot * SLOT_BYTES :][:size] = content[:size]
        return cls(slot, size, bytes(content[size:]))

    def unpack(self, memory: memoryview) -> Any:
        content = memory[self.slot * SLOT_BYTES :][: self.size]
        return pickle.loads(bytes(content) + self.overflow if self.overflow else content)


def map_in_order(
    build: Callable[[], Callable[[Task], Result]], tasks: Iterable[Task], workers: int
) -> Generator[Result, None, None]:
    """Map tasks in workers, which each call `build` once. A large `build` slows their start."""
    # `Executor.map` would read the whole input ahead.
    pending: deque[Future[_SharedPickle]] = deque()
    context, slots = multiprocessing.get_context("spawn"), workers * TASKS_PER_WORKER
    shared = context.RawArray("B", slots * SLOT_BYTES)
    memory = memoryview(shared).cast("B")
    pool = ProcessPoolExecutor(workers, context, _start_worker, (build, shared))
    try:
        for slot, task in zip(cycle(range(slots)), tasks):
            pending.append(pool.submit(_run_in_worker, _SharedPickle.pack(task, memory, slot)))
            if len(pending) == slots:
                yield pending.popleft().result().unpack(memory)
        while pending:
            yield pending.popleft().result().unpack(memory)
    except BrokenProcessPool:
        raise UserError(
            "a worker process was killed, probably for lack of memory. "
            "Lower --workers and run the command again"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


_function: Callable[[], Callable[[Any], Any]]
_memory: memoryview


def _start_worker(build: Callable[[], Callable[[Any], Any]], shared: Any) -> None:
    global _function, _memory
    _memory = memoryview(shared).cast("B")
    _function = cache(build)  # called in a task, where a failure reaches the parent
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """End this worker when its parent is killed. It would otherwise wait for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run_in_worker(task: _SharedPickle) -> _SharedPickle:
    return _SharedPickle.pack(_function()(task.unpack(_memory)), _memory, task.slot)
