"""Hosts made of namespaces, joined by a bridge and cut off from every other network.

Each has its own name, address, processes and `local` folder. All that runs on one ends with it,
and it ends with this process.
"""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

ADDRESSES = {"head": "10.77.0.1", "node1": "10.77.0.11", "node2": "10.77.0.12"}
NODES = ["node1", "node2"]
PATH = os.pathsep.join([str(Path(sys.executable).parent), "/usr/sbin", "/sbin", os.environ["PATH"]])
INIT = (
    "import signal, sys; signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(); sys.stdin.read()"
)
UNSHARE = ["unshare", "--net", "--uts", "--ipc", "--pid", "--mount-proc", "--kill-child"]

SSHD_CONFIG = """
HostKey {folder}/host_key
AuthorizedKeysFile {folder}/user_key.pub
StrictModes no
PasswordAuthentication no
PidFile none
SetEnv HOME={folder}
"""
SSH_CONFIG = """
IdentityFile {folder}/user_key
IdentitiesOnly yes
UserKnownHostsFile {folder}/known_hosts
Host alias
    HostName node2
"""
SLURM_CONFIG = """
ClusterName=test
SlurmctldHost=head(10.77.0.1)
SlurmUser=root
StateSaveLocation=/run/slurm
SlurmdSpoolDir=/run/slurm
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MailProg=/bin/true
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
GresTypes=gpu
NodeName=node1 NodeAddr=10.77.0.11 CPUs=4 Gres=gpu:4
NodeName=node2 NodeAddr=10.77.0.12 CPUs=4 Gres=gpu:4
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=all Nodes=ALL Default=YES GraceTime=60
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def need(*programs):
    if missing := [name for name in programs if not shutil.which(name, path=PATH)]:
        pytest.skip(f"{', '.join(missing)} is not installed; .ci/run names the packages")


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.1)
    return result


class Cluster:
    def __init__(self, folder):
        need("unshare", "nsenter", "ip")
        if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
            pytest.skip("hosts are made of namespaces, and this user may not make them")
        self.folder = folder
        self.local = folder / "local"
        self.local.mkdir()
        self.environment = {"PATH": PATH, "HOME": str(folder), "SLURM_CONF": f"{folder}/slurm.conf"}
        self._holders, self._inits, self._processes = [], {}, []

    def boot(self):
        for name in ADDRESSES:
            command = [*UNSHARE, sys.executable, "-uSc", INIT]
            holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self._holders.append(holder)
            holder.stdout.readline()
            self._inits[name] = psutil.Process(holder.pid).children()[0].pid
        self.shell("head", "ip link add switch type bridge; ip link set switch up")
        for name, address in ADDRESSES.items():
            self._set_up(name, address)

    def close(self):
        for holder in self._holders:
            holder.communicate()
        for process in self._processes:
            process.wait()

    def _set_up(self, name, address):
        cable = f"ip link add to-{name} type veth peer name eth0 netns {self._inits[name]}"
        plug = f"{cable}; ip link set to-{name} master switch up"
        subprocess.run(
            ["nsenter", "-t", str(self._inits["head"]), "--net", "sh", "-ec", plug],
            env=self.environment,
            check=True,
        )
        # As on Debian, a host's own name leads to loopback.
        names = ADDRESSES | {name: "127.0.1.1", "localhost": "127.0.0.1"}
        hosts = self.folder / f"hosts-{name}"
        hosts.write_text("".join(f"{number} {host}\n" for host, number in names.items()))
        self.disk(name).mkdir()
        self.shell(
            name,
            f"""hostname {name}
            ip link set lo up; ip address add {address}/24 dev eth0; ip link set eth0 up
            mount --bind {hosts} /etc/hosts; mount --bind {self.disk(name)} {self.local}
            mount -t tmpfs none /run; mkdir /run/sshd /run/munge /run/slurm""",
        )

    def disk(self, name):
        """What that host sees as `local`."""
        return self.folder / f"disk-{name}"

    def start(self, name, *command, cwd="/", env=None, **options):
        enter = ["nsenter", "-t", str(self._inits[name]), "-n", "-u", "-i", "-m", "-p"]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(
            [*enter, "env", "-C", cwd, *map(str, command)],
            env=self.environment | (env or {}),
            text=True,
            **pipes | options,
        )
        self._processes.append(process)
        return process

    def shell(self, name, script):
        process = self.start(name, "sh", "-ec", script)
        output, errors = process.communicate()
        assert process.returncode == 0, errors
        return output

    def _daemon(self, name, program, *arguments):
        with (self.folder / f"{program}-{name}.log").open("w") as log:
            self.start(name, shutil.which(program, path=PATH), *arguments, stdout=log, stderr=log)

    def start_ssh(self):
        need("ssh", "sshd")
        folder = self.folder
        for key in ("host_key", "user_key"):
            self.shell("head", f"ssh-keygen -q -t ed25519 -N '' -f {folder / key}")
        (folder / "known_hosts").write_text(f"* {(folder / 'host_key.pub').read_text()}")
        (folder / "sshd_config").write_text(SSHD_CONFIG.format(folder=folder))
        (folder / "ssh_config").write_text(SSH_CONFIG.format(folder=folder))
        for name in ADDRESSES:
            self.shell(
                name,
                f"""mount --bind {folder}/ssh_config /etc/ssh/ssh_config
                if [ -d ~root/.ssh ]; then mount -t tmpfs none ~root/.ssh; fi""",
            )
        for name in NODES:
            self._daemon(name, "sshd", "-D", "-e", "-f", folder / "sshd_config")
            wait_until(lambda name=name: ":22 " in self.shell(name, "ss -ltn"))

    def start_slurm(self):
        need("munged", "slurmctld", "slurmd", "srun")
        (self.folder / "slurm.conf").write_text(SLURM_CONFIG)
        # Any character devices can stand in for GPUs: Slurm only hands out their numbers.
        gpus = "".join(
            f"Name=gpu File=/dev/{name}\n" for name in ("null", "zero", "full", "random")
        )
        (self.folder / "gres.conf").write_text(gpus)
        key = self.folder / "munge.key"
        key.write_bytes(os.urandom(64))
        for name in ADDRESSES:
            files = [f"--key-file={key}", "--seed-file=/run/munge/seed"]
            self._daemon(name, "munged", "--foreground", "--force", *files)
            wait_until(lambda name=name: "socket.2\n" in self.shell(name, "ls /run/munge"))
            self._daemon(name, "slurmctld" if name == "head" else "slurmd", "-D")
        wait_until(lambda: self.shell("head", "sinfo -h -o '%D %t' || true") == "2 idle\n")

    def processes(self, name=None):
        """Those that run on one host, or on any."""
        inits = [self._inits[name]] if name else self._inits.values()
        spaces = {Path(f"/proc/{pid}/ns/pid").readlink() for pid in inits}
        for process in psutil.process_iter(["cmdline"]):
            with suppress(OSError):
                if Path(f"/proc/{process.pid}/ns/pid").readlink() in spaces:
                    yield process

    def command_lines(self):
        return {
            p.pid: line for p in self.processes() if (line := " ".join(p.info["cmdline"] or ()))
        }
