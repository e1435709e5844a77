"""Work in daemon threads. A `ThreadPoolExecutor` would hold up the exit while a server is down."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, as_completed
from typing import Any, TypeVar

_T = TypeVar("_T")
_R = TypeVar("_R")


def in_background(work: Callable[..., _R], *arguments: Any) -> Future[_R]:
    future: Future[_R] = Future()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def map_in_threads(work: Callable[[_T], _R], items: Sequence[_T], threads: int) -> list[_R]:
    """The results in order. The first error is raised at once, and no further item is begun."""
    if min(threads, len(items)) <= 1:
        return list(map(work, items))
    results: dict[int, _R] = {}
    places, has_ended = iter(range(len(items))), threading.Event()

    def take_items() -> None:
        for place in places:
            if has_ended.is_set():
                return
            results[place] = work(items[place])

    try:
        for worker in as_completed([in_background(take_items) for _ in items[:threads]]):
            worker.result()
    finally:
        has_ended.set()
    return [results[place] for place in range(len(items))]
