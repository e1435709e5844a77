"""What saving and loading cost in time and memory, at two sizes, on CPU ranks.

    python benchmarks/checkpoint_cost.py [--folder DIR] [--layers N]

The stall is the time for which training waits: in `Saver.save`, and for the copy before the next
update. It is set against `torch.save` of the same tensors to the same disk, without a sync. The
thread that copies and writes also competes with the step, here one of 64 tokens on one thread, so
the table gives the forward and backward pass alone and beside a save. A save's whole time includes
its syncs. Times are the slowest rank's, and the median of three rounds, but for the stall, which
is the longest. Loads read from the page cache.

Memory is the peak resident set above what the rank holds anyway: for a load its state, and for a
save a step's peak and one copy of what it owns.
glibc is told to hand large blocks back, so that this is the memory in use. It needs Linux.
"""

import argparse
import ctypes
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import torch.distributed as dist

from benchmarks.checkpoint_job import job_in
from megatron.checkpoint import Counters, load_optimizer, load_weights, open_checkpoint
from megatron.checkpoint.state import owned_blocks
from megatron.config import Settings
from megatron.engines import TorchEngine
from megatron.planner.report import table
from megatron.training.saver import Saver
from megatron.training.starting import start_run
from tests.support.harness import run_ranks

ROUNDS = 3
LAYERS = 1
_M_MMAP_THRESHOLD = -3


class Saving(NamedTuple):
    share: int
    largest_tensor: int
    stall: float
    torch_save: float
    whole: float
    passes: float
    passes_beside: float
    excess: int


class Loading(NamedTuple):
    seconds: float
    excess: int


def measure(folder: Path, layers: int = LAYERS) -> Iterator[str]:
    heads = ["ranks", "state MB", "stall s", "torch.save s", "ratio", "save s", "load s"]
    heads += ["pass s", "beside s", "save excess MB", "load excess MB", "largest tensor MB"]
    rows = []
    for ranks, depth in [(1, layers), (1, 10 * layers), (2, 10 * layers)]:
        save, load, state = costs(folder / f"{ranks}x{depth}", ranks, depth)
        times = [save.stall, save.torch_save, save.stall / save.torch_save, save.whole]
        times += [load.seconds, save.passes, save.passes_beside]
        sizes = (save.excess, load.excess, save.largest_tensor)
        cells = [f"{state / 1e6:.0f}", *(f"{value:.3f}" for value in times)]
        rows.append([str(ranks), *cells, *(f"{size / 1e6:.1f}" for size in sizes)])
    yield from table(heads, rows)


def costs(folder: Path, ranks: int, layers: int) -> tuple[Saving, Loading, int]:
    """The largest of each over the ranks, and the bytes of their whole state."""
    settings = job_in(
        folder,
        num_layers=layers,
        hidden_size=768,
        max_position_embeddings=64,
        train_batch_size=ranks,
        train_iters=ROUNDS,
        keep_last_n_checkpoints=2,
        zero_optimization={"stage": 3},
    )
    savings, loadings = run_ranks(ranks, _save, settings), run_ranks(ranks, _load, settings)
    save = Saving(*map(max, zip(*savings, strict=True)))
    load = Loading(*map(max, zip(*loadings, strict=True)))
    return save, load, sum(saving.share for saving in savings)


def _save(settings: Settings) -> Saving:
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**17)
    run, engine = start_run(settings)
    batch = next(run.training_batches(engine.model))
    passes = []
    for _ in range(ROUNDS):
        passes.append(_seconds(engine.accumulate, batch))
        engine.update()
    state = {f"{b.name}@{b.offsets}": b.values for b in owned_blocks(engine, with_optimizer=True)}
    share = sum(tensor.nbytes for tensor in state.values())
    reference = Path(settings.values["save"]).with_name(f"rank{dist.get_rank()}.pt")
    stalls, wholes, beside, blocking = [], [], [], []
    with closing(Saver(run, engine)) as saver:
        _resident_bytes_from_now()
        engine.accumulate(batch)
        engine.update()
        held = _status("VmHWM")
        saver.poll()  # as the loop does after its first step
        saver.poll(wait=True)
        for step in range(1, ROUNDS + 1):
            began = time.perf_counter()
            stall = _seconds(saver.save, Counters(step=step, updates=step))
            beside.append(_seconds(engine.accumulate, batch))
            assert engine.reader is not None
            stalls.append(stall + _seconds(engine.reader.result))
            saver.poll(wait=True)
            wholes.append(time.perf_counter() - began)
            engine.update()
        excess = _status("VmHWM") - held - share
    for _ in range(ROUNDS):
        blocking.append(_seconds(torch.save, state, reference))
        reference.unlink()
    largest = max(4 * torch.Size(shard.spec.shape).numel() for shard in engine.model.shards)
    torch_save, whole, alone, together = map(statistics.median, (blocking, wholes, passes, beside))
    return Saving(share, largest, max(stalls), torch_save, whole, alone, together, excess)


def _load(settings: Settings) -> Loading:
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**17)
    _, engine = start_run(settings.updated({"save": None}, "the benchmark"))
    held = _resident_bytes_from_now()
    seconds = [_seconds(_read, engine, settings.values["save"])]
    states = [engine.optimizer.state_of(shard.values) for shard in engine.model.shards]
    excess = _status("VmHWM") - held - sum(t.nbytes for state in states for t in state.values())
    del states
    seconds += [_seconds(_read, engine, settings.values["save"]) for _ in range(ROUNDS - 1)]
    return Loading(statistics.median(seconds), excess)


def _read(engine: TorchEngine, location: str) -> None:
    checkpoint = open_checkpoint(location)
    assert checkpoint.progress is not None
    tensors = checkpoint.tensors_with_optimizer(engine.model.config.model)
    load_weights(engine.model, tensors)
    load_optimizer(engine, tensors, checkpoint.progress)


def _seconds(action: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - began


def _resident_bytes_from_now() -> int:
    """And forget the peak so far."""
    Path("/proc/self/clear_refs").write_text("5")
    return _status("VmRSS")


def _status(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", help="on the disk to measure; by default the temporary one")
    parser.add_argument("--layers", type=int, default=LAYERS, help="of the smaller model")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        print(*measure(Path(folder), arguments.layers), sep="\n")


if __name__ == "__main__":
    main()
