"""Real processes for the tests: ranks over gloo, and the `deepy.py` command."""

import json
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

from megatron.errors import UserError

ROOT = Path(__file__).parents[2]
TIMEOUT = 600

# Ranks are forked from a process that has imported PyTorch, which saves each of them 7 seconds.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "megatron.diagnostics.benchmark",
        "megatron.training.loop",
        "megatron.inference.evaluation",
        "megatron.inference.generation",
        "torch._inductor.compile_fx",
        "torch.distributed.pipelining",
        "pytest",
        "tests.support.harness",
    ]
)


def run_ranks(world_size, function, *args):
    """Each rank's `function(*args)`, in fresh processes that have joined a process group."""
    with tempfile.TemporaryDirectory() as folder:
        setting = (world_size, Path(folder), Path.cwd(), dict(os.environ))
        ranks = [
            _context.Process(target=_rank, args=(rank, *setting, function, args))
            for rank in range(world_size)
        ]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + TIMEOUT
        try:
            while running := [process.sentinel for process in ranks if process.exitcode is None]:
                if any(process.exitcode for process in ranks):
                    break
                assert wait(running, deadline - time.monotonic()), "the ranks hang"
        finally:
            for process in ranks:
                process.kill()
                process.join()
        if errors := sorted(Path(folder).glob("error*")):
            raise pickle.loads(errors[0].read_bytes())
        if any(process.exitcode for process in ranks):
            raise ChildProcessError([process.exitcode for process in ranks])
        return [pickle.loads(Path(folder, f"result{r}").read_bytes()) for r in range(world_size)]


def _rank(rank, world_size, folder, cwd, environment, function, args):
    import torch
    import torch.distributed as dist

    os.chdir(cwd)
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    torch.set_num_threads(1)
    try:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=world_size)
        (folder / f"result{rank}").write_bytes(pickle.dumps(function(*args)))
        dist.barrier()
    except BaseException as error:
        shown = error if isinstance(error, UserError) else AssertionError(traceback.format_exc())
        (folder / f"partial{rank}").write_bytes(pickle.dumps(shown))
        (folder / f"partial{rank}").rename(folder / f"error{time.time_ns()}")
        os._exit(1)


def _pretrain(values):
    from megatron.config import Settings
    from megatron.training.loop import train

    train(Settings().updated(values, "the test"))


def train(values, world_size=None):
    """Train as `train.py` does, and return the lines of `metrics.jsonl`."""
    ranks_per_model = values.get("model_parallel_size", 1) * (values.get("pipe_parallel_size") or 1)
    run_ranks(world_size or ranks_per_model, _pretrain, values)
    if not values.get("save"):  # so that the test's next run may have this log_dir
        Path(values["log_dir"], "run_identity.json").unlink(missing_ok=True)
    return read_metrics(values["log_dir"])


def read_metrics(log_dir):
    return [json.loads(line) for line in Path(log_dir, "metrics.jsonl").read_text().splitlines()]


def column(metrics, key):
    return [line[key] for line in metrics if key in line]


def write_config(path, values):
    path.write_text(json.dumps(values, indent=1))
    return str(path)


def run_script(script, *arguments, **options):
    """Run one of the repository's scripts, such as `deepy.py`, as a user does."""
    command = [sys.executable, str(ROOT / script), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, **options)
