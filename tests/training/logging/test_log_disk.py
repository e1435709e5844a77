"""The log on a full disk, a long log, and what W&B is told of the run's end."""

import errno
import os
import struct
import tracemalloc
from pathlib import Path

import pytest

from megatron.training.logging import async_logger, metrics_file
from megatron.training.logging.metrics_file import MetricsFile
from tests.support.checkpoints import attempt, named, repeatable
from tests.support.harness import read_metrics, run_ranks
from tests.support.train_command import both_ways, give


def _attempt_with_room_for(lines, values):
    """Stands in for a disk that fills up, and stays full."""
    append, room = metrics_file.append, iter(range(lines))

    def append_until_full(path, text):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        append(path, text)

    metrics_file.append, async_logger.BACKLOG = append_until_full, 50
    return attempt(values)


@both_ways
def test_a_log_disk_that_stays_full_loses_no_line(small, tmp_path, way):
    values = small | {"train_iters": 70, "checkpoint_factor": 20, "eval_interval": 30}
    give(unbroken := named(values, tmp_path, "unbroken"))
    [said] = run_ranks(1, _attempt_with_room_for, 3, values | {"exit_interval": 60})
    spill = Path(values["save"], "unwritten_log.jsonl")
    assert f"59 lines could not be written to {values['log_dir']}. They are in {spill}" in said
    with Path(values["log_dir"], "metrics.jsonl").open("a") as log:  # as after a kill in the merge
        log.writelines(spill.read_text().splitlines(keepends=True)[:2])
    assert give(values, way)[0] == 0
    assert repeatable(read_metrics(values["log_dir"])) == repeatable(
        read_metrics(unbroken["log_dir"])
    )
    assert not spill.exists()


def test_without_save_the_unwritten_lines_are_printed(small):
    [said] = run_ranks(1, _attempt_with_room_for, 3, small | {"save": None})
    assert all(f'{{"step": {step}, "loss"' in said for step in (4, 5, 6))


def test_a_long_log_is_streamed(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 2.5}\n' * 100_000)
    tracemalloc.start()
    MetricsFile(tmp_path, 0, "new").open()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "metrics.superseded.jsonl").stat().st_size / 4


@pytest.mark.slow
def test_a_new_run_over_a_million_lines(small):
    Path(small["log_dir"]).mkdir()
    Path(small["log_dir"], "metrics.jsonl").write_text(old := '{"step": 1, "loss": 2.5}\n' * 10**6)
    assert give(small, "deepy.py")[0] == 0
    assert len(read_metrics(small["log_dir"])) == 8
    assert Path(small["log_dir"], "metrics.superseded.jsonl").read_text() == old


def _wandb_records(path):
    """The file is a LevelDB log: a 7-byte header, then pieces that never cross a 32 KiB block."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        length, kind = struct.unpack_from("<4xHB", content, at)
        record += content[at + 7 : at + 7 + length]
        at += 7 + length
        if (room := -at % 2**15) < 7:
            at += room
        if kind in (1, 4):  # whole, or the last piece
            yield Record.FromString(record)
            record = b""


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "way", "code"), [(1e-3, "forked", 0), (1e30, "deepy.py", 1)])
def test_wandb_is_told_that_a_run_has_failed(small, rate, way, code):
    give(small | {"use_wandb": True, "optimizer": {"type": "Adam", "params": {"lr": rate}}}, way)
    [path] = Path(small["log_dir"]).glob("wandb/offline-run-*/*.wandb")
    assert [r.exit.exit_code for r in _wandb_records(path) if r.HasField("exit")] == [code]
