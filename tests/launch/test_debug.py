"""`deepy.py --debug`."""

import io
import os
import pty
import re
import subprocess
import sys
from contextlib import redirect_stdout, suppress
from unittest import mock

import pytest

from megatron.errors import USER_ERROR_STATUS
from megatron.launch.cli import main
from tests.support.harness import ROOT, TIMEOUT, column, run_ranks, train, write_config

CLUSTER = {"num_nodes": 2, "num_gpus": 2, "hostfile": "absent", "model_parallel_size": 2}
OWN_CONFIG = """
from megatron.neox_arguments import NeoXArgs
from megatron.training import pretrain
pretrain(NeoXArgs.from_ymls(["cluster.yml"], {"log_dir": "other"}))
"""


def _debug(*arguments):
    harness_keeps_its_group = mock.patch("megatron.launch.debug.leave_job")
    with harness_keeps_its_group, redirect_stdout(io.StringIO()) as output:
        try:
            main(["--debug", *arguments])
        except SystemExit as stop:
            return stop.code
    return [float(loss) for loss in re.findall(r"\| lm_loss: (\S+)", output.getvalue())]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_clusters_run_goes_on_in_one_process_and_is_left_untouched(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = column(train(tiny), "loss")
    keys = {"save": "save", "load": "save", "tensorboard_dir": "board", "checkpoint_factor": 2}
    batch = {"train_batch_size": None, "gradient_accumulation_steps": 2}
    cluster = tiny | CLUSTER | keys | batch | {"device": "cuda", "keep_last_n_checkpoints": 1}
    write_config(tmp_path / "cluster.yml", cluster)
    (tmp_path / "own.py").write_text(OWN_CONFIG)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    before = contents(tmp_path)
    assert run_ranks(1, _debug, "train.py", "cluster.yml") == [pytest.approx(expected, abs=1e-4)]
    unknown_batch = ["train.py", "cluster.yml", "--set", "num_gpus=null"]
    assert run_ranks(1, _debug, *unknown_batch) == [USER_ERROR_STATUS]
    assert contents(tmp_path) == before

    train(tiny | keys | {"exit_interval": 6})
    before = contents(tmp_path)
    assert run_ranks(1, _debug, "own.py", "cluster.yml") == [pytest.approx(expected[6:], abs=1e-4)]
    assert contents(tmp_path) == before


BREAKS = """
from megatron.engines import TorchEngine
from megatron.launch.commands import COMMANDS

def update(engine):
    breakpoint()
    raise KeyError(engine.mesh.world.size)
TorchEngine.update = update
COMMANDS["train"].main()
"""


def test_pdb_stops_at_a_breakpoint_and_at_an_exception(tiny, tmp_path):
    (tmp_path / "breaks.py").write_text(BREAKS)
    config = write_config(tmp_path / "a.yml", tiny | CLUSTER)
    command = [sys.executable, ROOT / "deepy.py", "breaks.py", config, "--debug"]
    ours, theirs = pty.openpty()
    with subprocess.Popen(command, cwd=tmp_path, stdin=theirs, stdout=theirs, stderr=theirs) as job:
        os.close(theirs)
        shown, answers = "", ["p 6 * 7 + engine.mesh.tensor.size", "continue", "p engine", "quit"]
        with suppress(OSError):  # how a terminal ends
            while data := os.read(ours, 4096):
                shown += data.decode(errors="replace")
                if shown.endswith("(Pdb) "):
                    os.write(ours, f"{answers.pop(0)}\n".encode())
        assert job.wait(TIMEOUT) == 1
    assert re.search(r"43\r\n.*Traceback.*KeyError: 1.*TorchEngine object", shown, re.DOTALL), shown
    assert "starting\x1b" not in shown
