"""Time limits, requeueing and signals, on a real Slurm."""

import re
import sys
import time

import pytest

from megatron.runtime import slurm as slurm_commands
from tests.launch.cluster import wait_until
from tests.launch.processes import acting
from tests.launch.running import through
from tests.support.harness import ROOT, column, read_metrics

SECONDS = 600


def hold(name):
    return f"open('{name}', 'w').close()\nwhile os.path.exists('{name}'): time.sleep(0.05)"


class Batch:
    def __init__(self, running, *arguments):
        self.cluster, self.folder = running.cluster, running.folder
        command = ["sbatch", "--parsable", "--output=out", "--open-mode=append", *arguments]
        sbatch = self.cluster.start("head", *command, cwd=self.folder, env={"OMP_NUM_THREADS": "1"})
        self.number = running.end(sbatch)[1].strip()

    @property
    def output(self):
        return path.read_text() if (path := self.folder / "out").exists() else ""

    def state(self):
        return self.cluster.shell("head", f"squeue -h -t all -j {self.number} -o %T").strip()

    def wait_for(self, condition):
        """Slurm holds a requeued job back for two minutes, unless it is told not to."""

        def has_come():
            if condition():
                return True
            state = self.state()
            assert state in ("PENDING", "RUNNING", "COMPLETING", "COMPLETED"), self.output
            time.sleep(1)  # slurmd refuses a job that starts in the second in which it ended
            if state == "PENDING":
                self.cluster.shell("head", f"scontrol update job={self.number} starttime=now || :")
            return False

        wait_until(has_come, SECONDS)

    def at(self, name, command):
        """Run the command while a rank is held there."""
        self.wait_for((self.folder / name).exists)
        self.cluster.shell("head", f"{command} {self.number}")
        time.sleep(2)  # Slurm answers before it has signalled
        (self.folder / name).unlink()


@pytest.mark.slow
@through("slurm")
def test_a_chain_of_jobs_is_the_unbroken_run(running, faulty, unbroken, tiny, tmp_path):
    """The first ends for its time limit and the second for SIGUSR1. The third is cancelled."""
    (tmp_path / "deepy.py").symlink_to(ROOT / "deepy.py")
    near_limit = "time.sleep(3)"
    faults = (0, 1, near_limit), (0, 4, hold("a")), (0, 7, hold("b"))
    keys = {"num_gpus": 1, "save": 'it\'s "$$saved"'}
    arguments = [*faulty(*faults, **keys), "--set", "slurm_margin_in_mins=30"]
    script = ["--nodes=2", ROOT / "tools/deepy.sbatch", *arguments]
    job = Batch(running, "--time=30", *script)
    wait_until(lambda: "requeueing" in job.output and job.state() == "PENDING", SECONDS)
    job.cluster.shell("head", f"scontrol update job={job.number} timelimit=1-0")
    job.at("a", "scancel --batch --signal=USR1")
    job.at("b", "scancel")
    wait_until(lambda: job.state() == "CANCELLED")
    stops = re.findall(r"^stopped by (.*) after step (\d+), which is saved", job.output, re.M)
    assert [cause for cause, _ in stops] == ["Slurm's time limit", "SIGUSR1", "SIGTERM"], job.output
    assert job.output.count("requeueing") == 2

    last = Batch(running, *script)
    last.wait_for(lambda: last.state() == "COMPLETED")
    assert re.findall(r"^resuming .* at step (\d+)", last.output, re.M) == [n for _, n in stops]
    assert column(read_metrics(tiny["log_dir"]), "loss") == unbroken()


@pytest.mark.slow
@through("slurm")
def test_ranks_that_srun_started_save_and_requeue_too(running, faulty):
    config = faulty((1, 3, hold("a")))[1]
    (running.folder / "job.sh").write_text('#!/bin/sh\nexec srun "$@"\n')
    job = Batch(
        running, "--nodes=1", "--ntasks=2", "job.sh", sys.executable, ROOT / "train.py", config
    )
    job.wait_for((running.folder / "a").exists)
    sockets = job.cluster.shell("node1", "ss -Hltnp | grep python").splitlines()
    assert {line.split()[3].rpartition(":")[0] for line in sockets} == {"127.0.0.1"}
    job.at("a", "scancel --signal=USR1")
    wait_until(lambda: job.state() == "PENDING")
    job.cluster.shell("head", f"scancel {job.number}")
    step = (running.folder / "save/latest").read_text().removeprefix("global_step")
    assert step in ("3", "4")
    assert f"stopped by SIGUSR1 after step {step}, which is saved" in job.output


@pytest.mark.slow
@through("slurm")
def test_a_job_that_hangs_up_to_its_limit_is_requeued_too(running, job):
    (running.folder / "deepy.py").symlink_to(ROOT / "deepy.py")
    arguments = job(acting("saved(1); print('up'); stay()"), num_gpus=1)
    batch = Batch(running, "--time=1", ROOT / "tools/deepy.sbatch", *arguments)
    wait_until(lambda: "up" in batch.output and batch.state() in ("PENDING", "TIMEOUT"), SECONDS)
    assert (batch.state(), "requeueing" in batch.output) == ("PENDING", True)
    batch.cluster.shell("head", f"scancel {batch.number}")


SAVES_ON_SIGTERM = """
from megatron.runtime import launch_arguments
def save(*_):
    saved(7)
    launcher_events.tell(launcher_events.Halted(75, "saved"))
    sys.exit()
signal.signal(signal.SIGTERM, save)
print("up, with step", launch_arguments.received.saved_step)
if not start:
    stay()
"""


@pytest.mark.slow
@through("slurm")
def test_a_preempted_job_comes_back_and_knows_that_it_has_saved(running, job):
    """It ends by itself within its partition's GraceTime."""
    (running.folder / "deepy.py").symlink_to(ROOT / "deepy.py")
    arguments = job(acting(SAVES_ON_SIGTERM), num_gpus=1)
    batch = Batch(running, "--nodes=2", ROOT / "tools/deepy.sbatch", *arguments)
    batch.wait_for(lambda: "up" in batch.output)
    batch.cluster.shell("head", "sbatch -p urgent --nodes=2 --exclusive -o /dev/null --wrap=true")
    batch.wait_for(lambda: batch.state() == "COMPLETED")
    assert set(re.findall(r"up, with step (\d)", batch.output)) == {"0", "7"}, batch.output
    assert not list(batch.cluster.folder.glob(f".cache/deepy/slurm/*-{batch.number}"))


@pytest.mark.slow
@through("slurm")
def test_a_rank_that_dies_after_the_warning_does_not_end_the_chain(running, job):
    (running.folder / "deepy.py").symlink_to(ROOT / "deepy.py")
    arguments = job(acting("saved(1); print('up'); stay()"), num_gpus=1)
    batch = Batch(running, ROOT / "tools/deepy.sbatch", *arguments)
    batch.wait_for(lambda: "up" in batch.output)
    batch.cluster.shell("head", f"scancel --batch --signal=USR1 {batch.number}")
    batch.wait_for(lambda: "requeueing" in batch.output)
    wait_until(lambda: batch.state() == "PENDING")
    batch.cluster.shell("head", f"scancel {batch.number}")
    assert "but not saved: rank 0 was killed by SIGUSR1" in batch.output


@through("slurm")
@pytest.mark.parametrize(("limit", "seconds"), [("5", 300), ("2-3:04", 183840), ("0", None)])
def test_slurms_times_are_read(running, limit, seconds):
    code = "from megatron.runtime.slurm import *; print(time_left_and_limit(job_id()))"
    command = ["srun", f"--time={limit}", sys.executable, "-c", code]
    times = eval(running.end(running.cluster.start("head", *command, cwd=ROOT))[1])
    assert times == (seconds and (pytest.approx(seconds, abs=60), seconds))


def test_one_task_of_an_array_requeues_only_itself(monkeypatch):
    for name, value in {"JOB_ID": "7", "ARRAY_JOB_ID": "7", "ARRAY_TASK_ID": "2"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert slurm_commands.job_id() == "7_2"
