"""Work that rank 0 drives, such as interactive generation, while the other ranks wait."""

import threading
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch.distributed as dist

from megatron.inference.language_model import LanguageModel

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

HEARTBEAT_SECONDS = 10.0
_WAIT, _LEAVE = "wait", "leave"


class Leader:
    """Rank 0's handle for calling a function on all ranks."""

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self._lock = threading.Lock()

    def on_all_ranks(
        self,
        function: Callable[Concatenate[LanguageModel, _Arguments], _Result],
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> _Result:
        with self._lock:
            _broadcast(self.model, (function, args, kwargs))
            return function(self.model, *args, **kwargs)

    def send_heartbeats(self, is_over: threading.Event) -> None:
        """Keep the other ranks' wait from timing out, however long a user or a download takes."""
        while not is_over.wait(HEARTBEAT_SECONDS):
            with self._lock:
                _broadcast(self.model, _WAIT)


def lead(model: LanguageModel, direct: Callable[[Leader], _Result]) -> _Result | None:
    """Run `direct` on rank 0, and return its result there. Every rank calls this."""
    if model.mesh.host.rank == 0:
        leader, is_over = Leader(model), threading.Event()
        thread = threading.Thread(target=leader.send_heartbeats, args=[is_over], daemon=True)
        thread.start()
        try:
            result = direct(leader)
        finally:
            is_over.set()
            thread.join()
        _broadcast(model, _LEAVE)
        return result
    while (message := _broadcast(model, None)) != _LEAVE:
        if message != _WAIT:
            function, args, kwargs = message
            function(model, *args, **kwargs)
    return None


def _broadcast(model: LanguageModel, message: object) -> Any:
    ranks, objects = model.mesh.host, [message]
    if ranks.size > 1:
        dist.broadcast_object_list(objects, group=ranks.group, group_src=0)
    return objects[0]
