"""One rank of a large job, alone: it builds its part and takes a step, with fake tensors.

    python benchmarks/fake_job.py [CONFIG] [--ranks 128 1024 16384]

The process group is PyTorch's fake one, whose collectives move nothing, so this shows the host's
work and no numerical result. Every size of job gives the rank the same micro-batches.
"""

import argparse
import gc
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from megatron.backends import backend_of
from megatron.config import Config, read_files
from megatron.engines import Batch, ShardedModel, TorchEngine
from megatron.mpu.startup import join_job, leave_job
from megatron.planner.report import table

CONFIG = Path(__file__).parents[1] / "configs/gpt3-175B.yml"
_FUSED_ADAMW = "_fused_adamw_.tensor_lr"


class Rehearsal(NamedTuple):
    groups: int
    weights: int
    """That the rank computes with."""
    masters: int
    """That it updates, each of which got a gradient."""
    start_seconds: float
    step_seconds: float
    host_bytes: int
    """The process's peak, PyTorch included."""


@contextmanager
def fake_job(rank: int, world_size: int) -> Iterator[None]:
    """Groups that ask for gloo become fake too, as nobody would answer them."""
    place = {"RANK": str(rank), "LOCAL_RANK": "0", "WORLD_SIZE": str(world_size)}
    new_group = dist.new_group

    def new_fake_group(*args: Any, backend: str = "", **options: Any) -> object:
        return new_group(*args, **options)

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    try:
        with (
            patch.dict(os.environ, place),
            patch.object(dist.distributed_c10d, "new_group", new_fake_group),
        ):
            yield
    finally:
        leave_job()


@contextmanager
def fake_tensors() -> Iterator[None]:
    """An operator with no rule for shapes would run on real zeros, and take real memory."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{_FUSED_ADAMW}", "Meta"):
            library.impl(_FUSED_ADAMW, lambda *_, **__: None, "Meta")
        with FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False):
            yield


def rehearse(config: Config, rank: int, passes: int | None, world_size: int) -> Rehearsal:
    """Times are the process's CPU time. Without `passes`, the step has the config's batch."""
    config = config.updated(device="cpu", compile=False)
    vocab_size = config.model.padded_vocab_size(50257)
    began = time.process_time()
    with fake_job(rank, world_size):
        mesh, device = join_job(config)
        with fake_tensors():
            model = ShardedModel(config, vocab_size, mesh, device, training=True)
            engine = TorchEngine(model, config.optim.schedule(1000))
            built = time.process_time()
            passes = passes or config.training.batching(mesh.data.size).accumulation
            tokens = torch.zeros((passes, 1, config.seq_length), dtype=torch.int64)
            engine.accumulate(Batch(tokens, tokens, [0] * passes))
            masters = [shard.values for shard in model.shards if shard.values.grad is not None]
            engine.update()
        return Rehearsal(
            groups=len(dist.distributed_c10d._world.pg_map),
            weights=sum(weight.numel() for weight in model.module.parameters()),
            masters=sum(master.numel() for master in masters),
            start_seconds=built - began,
            step_seconds=time.process_time() - built,
            host_bytes=backend_of("cpu").peak_memory(),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", default=CONFIG)
    parser.add_argument("--ranks", type=int, nargs="+", default=[128, 1024, 16384])
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--passes", type=int, default=2, help="micro-batches; 0 for the config's")
    options = parser.parse_args()
    config = Config.from_settings(read_files([options.config]))
    gc.freeze()  # A collection would otherwise walk all of PyTorch's objects, at a random moment.
    rows = []
    for world_size in options.ranks:
        with multiprocessing.get_context("fork").Pool(1) as fresh:
            run = fresh.apply(partial(rehearse, config, options.rank, options.passes, world_size))
        counts = [f"{count:,}" for count in (world_size, run.groups, run.weights, run.masters)]
        times = [f"{seconds:.2f}" for seconds in (run.start_seconds, run.step_seconds)]
        rows.append([*counts, *times, f"{run.host_bytes / 2**20:.0f}"])
    header = ["ranks", "groups", "weights", "masters", "start-up s", "step s", "host MiB"]
    print(*table(header, rows), sep="\n")


if __name__ == "__main__":
    main()
