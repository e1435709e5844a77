"""Queries to Slurm about the job that this process is in."""

import os
import re
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from megatron.errors import UserError

SECONDS_BETWEEN_QUESTIONS = 600
_TIMEOUT_SECONDS = 30
_DURATION = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")
_HELD = re.compile(r"^\s+Nodes=(\S+) .*\bGRES=(\S*)", re.MULTILINE)
_GPUS = re.compile(r"(?:^|,)gpu(?::[^:,(]+)?:(\d+)(?=[(,]|$)")  # as in gpu:a100:4(IDX:0-3)
ISOLATED_GPUS = (
    "Slurm shows each task one GPU alone, and NCCL cannot reach a GPU that its process does not "
    "see. Add --gpu-bind=none to srun, or start one deepy.py for the whole job"
)


def host_names(node_list: str) -> list[str]:
    try:
        return _ask("scontrol", "show", "hostnames", node_list).split()
    except OSError as error:
        raise UserError(
            f"cannot list the Slurm allocation {node_list} with scontrol: {error}. Put Slurm's "
            "commands on PATH, or name the hosts with hostfile or master_addr."
        ) from None


def gpu_counts(hosts: Sequence[str]) -> list[int]:
    """The GPUs that this job holds on each host. Outside a job, all that each host has."""
    counts: dict[str, int] = {}
    with suppress(OSError):
        if job := job_id():
            groups = _HELD.findall(_ask("scontrol", "--details", "show", "job", job))
        else:
            lines = _ask("sinfo", "--noheader", "--all", "--format=%N|%G").splitlines()
            groups = [line.partition("|")[::2] for line in lines]
        for names, resources in groups:
            if count := sum(map(int, _GPUS.findall(resources))):
                counts |= dict.fromkeys(host_names(names), count)
    return [counts.get(host, 0) for host in hosts]


def isolates_gpus() -> bool:
    """Whether this process is one of several tasks on a host, each of which sees one GPU alone."""
    tasks, hosts = (int(os.environ.get(f"SLURM_STEP_NUM_{n}") or 0) for n in ("TASKS", "NODES"))
    sees_one = re.fullmatch(r"\d+|GPU-[\w-]+", os.environ.get("CUDA_VISIBLE_DEVICES", ""))
    return tasks > hosts and bool(sees_one) and "LOCAL_RANK" not in os.environ


def job_id() -> str | None:
    """This job's id. An array task gets `array_task`, since the bare id can mean the array."""
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array and task else os.environ.get("SLURM_JOB_ID")


def time_left_and_limit(job: str) -> tuple[float, float] | None:
    """The job's time left and time limit in seconds. None if it has none, or Slurm fails."""
    with suppress(OSError):
        times = _DURATION.findall(_ask("squeue", "--noheader", f"--jobs={job}", "--format=%L %l"))
        return (_seconds(*times[0]), _seconds(*times[1])) if len(times) >= 2 else None
    # A container may lack the commands. Slurm 23.02 sets these.
    with suppress(KeyError, ValueError):
        start, end = (float(os.environ[f"SLURM_JOB_{name}_TIME"]) for name in ("START", "END"))
        return end - time.time(), end - start
    return None


def is_being_preempted(job: str) -> bool:
    """Whether the job is in its `GraceTime`. Slurm does not requeue a job that exits in it."""
    with suppress(OSError, ValueError):
        fields = "--Format=State,StartTime,PreemptTime"
        state, start, notice = _ask("squeue", "--noheader", f"--jobs={job}", fields).split()
        return state == "RUNNING" and int(notice) >= int(start)
    return False


def requeue(job: str, say: Callable[[str], None]) -> None:
    """Requeue the job. Slurm then kills this run of it, so call this last."""
    say(f"requeueing Slurm job {job}")
    try:
        _ask("scontrol", "requeue", job)
    except OSError as error:
        say(f"warning: the job was not requeued, so submit it again: {error}")


def submit(flags: Sequence[str], script: str, environment: dict[str, str]) -> str:
    """Submit a batch script, and return the job's id."""
    command = ["sbatch", "--parsable", *flags]
    try:
        answer = subprocess.run(
            command, input=script, capture_output=True, text=True, env=environment
        )
    except OSError as error:
        raise UserError(f"cannot run sbatch: {error.strerror}") from None
    if answer.returncode or not (job := re.search(r"^\d+", answer.stdout, re.MULTILINE)):
        raise UserError(f"Slurm refused the job: {answer.stderr.strip()}")
    return job[0]


def queued_arrays() -> set[str]:
    """The ids of this user's job arrays that have a pending or running task."""
    try:
        return set(_ask("squeue", "--noheader", "--all", f"--user={os.getuid()}", "-o%F").split())
    except FileNotFoundError:
        return set()
    except OSError as error:
        raise UserError(f"cannot list Slurm's jobs: {error}") from None


def _seconds(days: str, hours: str, minutes: str, seconds: str) -> float:
    return ((int(days or 0) * 24 + int(hours or 0)) * 60 + int(minutes)) * 60 + int(seconds)


def _ask(*command: str) -> str:
    # A user's defaults for `squeue`, such as a partition, could hide the job.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
    environment["SLURM_TIME_FORMAT"] = "%s"
    try:
        answer = subprocess.run(
            command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS, env=environment
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"{command[0]} did not answer") from None
    if answer.returncode:
        raise OSError(answer.stderr.strip())
    return answer.stdout
