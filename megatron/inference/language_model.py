"""A model and its tokenizer on all ranks: batches divided among them, or calls led by rank 0."""

import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from megatron.engines import ShardedModel
from megatron.engines.outputs import evaluating
from megatron.tokenizer import Tokenizer

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_Arguments = ParamSpec("_Arguments")

HEARTBEAT_SECONDS = 10.0
_WAIT, _LEAVE = "wait", "leave"


class LanguageModel:
    """A model and its tokenizer. All ranks make the same calls, and get the same results."""

    def __init__(
        self, model: ShardedModel, tokenizer: Tokenizer, stop_tokens: Iterable[int] = ()
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self._own_stop_tokens = set(stop_tokens)
        self.config = model.config
        self.mesh = model.mesh
        self.device = model.device
        self.own_ids = model.mesh.tensor.share(model.vocab_size)
        """The token ids that this rank computes logits for."""

    @cached_property
    def stop_tokens(self) -> set[int]:
        return self._own_stop_tokens.union(self.tokenizer.end_ids)

    def padded(self, rows: Sequence[Sequence[int]]) -> Tensor:
        """The rows as one tensor, padded on the right, where no causal layer sees the padding."""
        width = max(map(len, rows))
        return torch.tensor([[*row, *[0] * (width - len(row))] for row in rows], device=self.device)

    def map_batches(
        self,
        work: Callable[[list[_Item]], Sequence[_Result]],
        items: Sequence[_Item],
        batches: Sequence[Sequence[int]],
        use_cache: bool = False,
    ) -> list[_Result]:
        """Each item's result, as the last stage's `work` gives it. `batches` index `items`.

        The data ranks each take one batch at a time. One without a batch repeats another's, since
        a pass may need the weights or the experts of all of them.
        """
        mesh = self.mesh
        has_results = mesh.is_last_stage and mesh.tensor.rank == 0
        results: dict[int, _Result] = {}
        starts = range(0, len(batches), mesh.data.size)
        is_quiet = mesh.world.rank > 0 or not sys.stderr.isatty()
        with evaluating(self.model, use_cache, any_length=True):
            for start in tqdm(starts, unit="batch", delay=2, leave=False, disable=is_quiet):
                turn = start + mesh.data.rank
                batch = batches[min(turn, len(batches) - 1)]
                outcome = work([items[index] for index in batch])
                is_new = has_results and turn < len(batches)
                own = dict(zip(batch, outcome, strict=True)) if is_new else {}
                for part in mesh.host.all_gather_object(own):
                    results |= part
        return [results[index] for index in range(len(items))]


def argmax(logits: Tensor) -> Tensor:
    """Each row's first largest column. On a CPU, NumPy's takes a fifth of PyTorch's time."""
    if logits.is_cpu and logits.dtype == torch.float32:
        return torch.as_tensor(logits.numpy().argmax(-1))
    return logits.argmax(-1)


def longest_first(lengths: Sequence[int]) -> list[int]:
    """Indices in an order that keeps padding small, and runs out of memory at once if at all."""
    return sorted(range(len(lengths)), key=lambda index: -lengths[index])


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
