"""Hangs that look like work: spinning ranks and frozen disks. And the flight recorder."""

import json
import os
import pickle
import re
import signal
import subprocess

import pytest

from megatron.launch.fault_tolerance.watchdog import describe_hang
from megatron.launch.ipc.messages import CollectiveRecord
from tests.launch.cluster import PATH, need, wait_until
from tests.launch.processes import acting, family_of, is_gone, launched
from tests.support.harness import TIMEOUT, column, read_metrics, run_script

ALERT = 'echo "$DEEPY_EVENT" >> alerts'
SPIN = "while True: pass"


def test_a_rank_that_spins_with_the_gil_held_has_hung(job, tmp_path):
    """As Inductor's launcher does, once a stuck kernel has filled the GPU's queue."""
    code = "import re\nre.match('(a*)*b', 'a' * 99) if rank == 1 else stay()"
    result = run_script("deepy.py", *job(acting(code, False), hang_timeout=2), cwd=tmp_path)
    assert result.returncode == 1
    assert re.match("error: rank 1 seems to hang.*\n.*holds the GIL: rank 1\n", result.stderr)


def test_a_classifiers_spinning_rank_is_missing_from_a_collective(faulty, tiny, tmp_path):
    """Its steps differ in length. gloo's flight recorder stands in for NCCL's."""
    rows = [{"text": "word " * (1 + n * 7 % 13), "label": n % 2} for n in range(64)]
    (tmp_path / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    keys = {"task": "classification", "train_data_paths": ["rows.jsonl"], "eval_iters": 0}
    keys |= {"data_path": None, "split": None, "max_position_embeddings": 64, "save": None}
    arguments = faulty((1, 3, SPIN), hang_timeout=3, on_failure=ALERT, **keys)
    result = run_script("deepy.py", *arguments, cwd=tmp_path)
    assert (result.returncode, (tmp_path / "alerts").read_text()) == (1, "failed\n"), result.stderr
    absence = r"missing from gloo:\w+ number \d+: rank 1; waiting in it: rank 0\n"
    assert re.search(f"error: rank 1 seems to hang.*\n{absence}", result.stderr), result.stderr
    dump = pickle.loads((tmp_path / "logs/flight_recorder/gloo/rank_0").read_bytes())
    assert not all(entry["retired"] for entry in dump["entries"])


SPINS_IN_EVALUATION = """
import torch
from megatron.model.block import Block
forward = Block.forward
def spinning(*arguments):
    while not torch.is_grad_enabled(): pass
    return forward(*arguments)
Block.forward = spinning
"""


@pytest.mark.slow
@pytest.mark.parametrize(("step", "code"), [(1, SPIN), (4, SPINS_IN_EVALUATION)], ids=["1", "eval"])
def test_a_rank_that_spins_in_the_first_step_or_an_evaluation(faulty, tmp_path, step, code):
    arguments = faulty((0, step, code), hang_timeout=2, save=None, num_gpus=1)
    result = run_script("deepy.py", *arguments, cwd=tmp_path)
    assert (result.returncode, "no rank has done any work" in result.stderr) == (1, True)


def test_a_rank_that_waits_in_another_group_is_not_blamed():
    """Rank 0 waits for 1, which waits for 3. Rank 3's stack is the commonest."""
    records = {
        0: CollectiveRecord({"a": 5}, {"a": (5, "nccl:all_reduce")}),
        1: CollectiveRecord({"a": 4, "b": 9}, {"b": (9, "nccl:recv")}),
        2: CollectiveRecord({"c": 1}, {}),
        3: CollectiveRecord({"b": 8}, {}),
    }
    dumps = {n: (f"rank {n}", f'Thread:\n  File "{name}"') for n, name in enumerate("xyzz")}
    text, suspects = describe_hang(600, [], dumps, records)
    assert suspects == [3]
    assert text.splitlines()[1:3] == [
        "missing from nccl:recv number 9: rank 3; waiting in it: rank 1",
        "missing from nccl:all_reduce number 5: rank 1; waiting in it: rank 0",
    ]


@pytest.fixture
def disk(tmp_path):
    """Runs `fsfreeze` on a small file system of its own, which is mounted at `disk`."""
    need("mkfs.ext4", "mount", "fsfreeze")
    image, folder = tmp_path / "image", tmp_path / "disk"
    folder.mkdir()
    image.touch()
    os.truncate(image, 2**26)

    def run(*command):
        return subprocess.run(command, env={"PATH": PATH}, capture_output=True).returncode

    if run("mkfs.ext4", "-q", image) or run("mount", "-o", "loop", image, folder):
        pytest.skip("this user may not mount a loop image")
    try:
        assert folder.is_mount()
        yield lambda flag: run("fsfreeze", flag, folder)
    finally:
        run("fsfreeze", "--unfreeze", folder)
        run("umount", "--lazy", folder)


@pytest.mark.slow
def test_a_frozen_disk_gives_an_alert_and_the_job_carries_on_or_stops(
    disk, faulty, unbroken, tmp_path
):
    def hold(name):
        return f"open('{name}', 'w').close()\nwhile os.path.exists('{name}'): time.sleep(0.02)"

    def freeze_at(name, alerts):
        wait_until((tmp_path / name).exists, TIMEOUT)
        assert disk("--freeze") == 0
        (tmp_path / name).unlink()
        path = tmp_path / "alerts"
        wait_until(lambda: path.exists() and path.read_text().split() == alerts)

    keys = {"save": "disk/save", "log_dir": "disk/logs", "checkpoint_factor": 1}
    faults = (0, 2, hold("a")), (0, 7, hold("b"))
    with launched(faulty(*faults, hang_timeout=4, on_failure=ALERT, **keys), tmp_path) as launcher:
        try:
            freeze_at("a", ["stalled"])
            disk("--unfreeze")
            freeze_at("b", ["stalled"] * 2)
            family = family_of(launcher)
            launcher.terminate()
            errors = launcher.communicate(timeout=120)[1]
        finally:
            disk("--unfreeze")
    assert launcher.returncode == 128 + signal.SIGTERM
    assert re.search(r"SIGTERM, but not saved: rank \d has waited for a file system", errors)
    wait_until(lambda: all(map(is_gone, family)))
    assert column(read_metrics(tmp_path / "disk/logs"), "loss")[:5] == unbroken()[:5]


def test_an_object_store_that_never_answers_gives_an_alert(job, tmp_path):
    code = "from megatron.runtime import heartbeat\nwith heartbeat.phase('storage'): stay()"
    script = acting(f"signal.signal(signal.SIGTERM, signal.SIG_IGN)\n{code}")
    with launched(job(script, num_gpus=1, hang_timeout=1, on_failure=ALERT), tmp_path) as launcher:
        assert "rank 0 has waited for a file system or an object" in launcher.stderr.readline()
        launcher.terminate()
        assert launcher.wait(TIMEOUT) == 128 + signal.SIGTERM
    assert (tmp_path / "alerts").read_text().split() == ["stalled", "failed"]
    assert (tmp_path / "starts0").read_text() == "x"
