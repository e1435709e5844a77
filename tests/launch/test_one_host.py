"""The launcher on one machine, with scripts that need no PyTorch."""

import os
import pty
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from megatron.launch import entry
from megatron.launch.ipc.channel import Channel, sized
from megatron.launch.ipc.messages import Challenge, ConnectInfo, Hello, JobRequest, Refusal, Welcome
from tests.launch.cluster import wait_until
from tests.launch.processes import family_of, is_gone, launched
from tests.support.harness import TIMEOUT, run_script

STAYS = """
import os, subprocess, time
subprocess.Popen(["sleep", "1000"])
print("up")
time.sleep(1000)
"""


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 143), ("SIGINT", 130), ("SIGKILL", -9)])
def test_it_listens_on_loopback_and_nothing_outlives_it(job, tmp_path, name, status):
    with launched(job(STAYS), tmp_path) as launcher:
        assert [launcher.stdout.readline() for _ in range(2)] == ["up\n"] * 2
        family = family_of(launcher)
        assert sum(process.name() == "sleep" for process in family) == 2
        assert {c.laddr.ip for process in family for c in process.net_connections()} == {
            "127.0.0.1"
        }
        launcher.send_signal(signal.Signals[name])
        assert launcher.wait(TIMEOUT) == status
        assert launcher.stderr.read() == f"error: stopped by {name}\n" * (status > 0)
    wait_until(lambda: all(map(is_gone, family)), seconds=30)


ECHO = """
import atexit, os, socket, time
def leave_slowly():
    connection.close()
    time.sleep(1)
if os.environ["RANK"] == "1":
    listener = socket.create_server("meet", family=socket.AF_UNIX)
    connection = listener.accept()[0]
    {end}
while (peer := socket.socket(socket.AF_UNIX)).connect_ex("meet"):
    time.sleep(0.05)
peer.recv(1)
raise ConnectionError("rank 1 has gone")
"""


@pytest.mark.parametrize(
    ("end", "status", "message"),
    [
        ("raise KeyError(5)", 1, "rank 1 failed:\nTraceback"),
        ("os.kill(os.getpid(), 9)", 1, "rank 1 was killed by SIGKILL"),
        ("atexit.register(leave_slowly); exit(3)", 3, "rank 1 exited with status 3"),
    ],
)
def test_the_cause_is_named_and_not_its_echo(job, tmp_path, end, status, message):
    result = run_script("deepy.py", *job(ECHO.format(end=end)), cwd=tmp_path)
    assert result.returncode == status
    assert result.stderr.startswith(f"error: {message}")
    assert "has gone" not in result.stderr
    assert result.stderr in (tmp_path / "logs/rank1.log").read_text()
    assert result.stderr == (tmp_path / f"logs/{socket.gethostname()}_stderr.txt").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can enlarge a pipe")
def test_much_output_arrives_in_whole_lines_and_logs_are_appended_to(job, tmp_path):
    script = (
        "import fcntl, os\n"
        "fcntl.fcntl(1, fcntl.F_SETPIPE_SZ, 2**20)  # so that the write makes no pause\n"
        "os.write(1, (os.environ['RANK'] * 999 + '\\u00e9\\n').encode() * 500)"
    )
    for _ in range(2):
        result = run_script("deepy.py", *job(script), cwd=tmp_path, encoding="utf-8")
        assert sorted(result.stdout.splitlines()) == sorted(
            ["0" * 999 + "é", "1" * 999 + "é"] * 500
        )
    assert (tmp_path / "logs/rank1.log").read_bytes().count(b"1\xc3\xa9\n") == 1000


def test_rank_0_has_the_terminal_and_its_prompt_shows(job, tmp_path):
    script = "import sys\nprint('\\x1b[1mname? ', end='')\nprint(sys.stdout.isatty(), input())"
    ours, theirs = pty.openpty()
    with launched(job(script, num_gpus=1), tmp_path, stdin=theirs, stdout=theirs) as launcher:
        assert os.read(ours, 99) == b"\x1b[1mname? "
        os.write(ours, b"me\n")
        assert launcher.wait(TIMEOUT) == 0
    assert (tmp_path / "logs/rank0.log").read_text().endswith("\nname? True me\n")


def test_the_launcher_imports_no_pytorch(job, tmp_path):
    script = "import sys\nprint(sorted({'torch', 'pydantic'} & set(sys.modules)))"
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = run_script("deepy.py", *job(script, num_gpus=1), cwd=tmp_path, env=environment)
    assert (result.returncode, result.stdout) == (0, "[]\n")
    assert "torch" not in result.stderr


def test_two_commands_on_one_machine_meet_and_a_stranger_learns_nothing(job, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    keys = {"num_nodes": 2, "num_gpus": 1, "master_addr": "127.0.0.1", "master_port": port}
    arguments = job("import os\nprint(os.environ['RANK'], os.environ['MASTER_ADDR'])", **keys)
    with launched(arguments, tmp_path) as first:
        listening = wait_until(lambda: psutil.Process(first.pid).net_connections())
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
        health_check, stranger = (socket.create_connection(("127.0.0.1", port)) for _ in range(2))
        health_check.sendall(b"GET / HTTP/1.1\r\n\r\n")
        stranger = Channel(stranger)
        stranger.send(Hello(None, "stranger", "127.0.0.1", 1, "nonce", "gu\u00e9ss"))
        assert [type(stranger.receive()) for _ in range(3)] == [Challenge, Refusal, type(None)]
        assert run_script("deepy.py", *arguments, cwd=tmp_path).returncode == 0
        assert sorted(first.communicate()[0].splitlines()) == ["0 127.0.0.1", "1 127.0.0.1"]
    assert first.returncode == 0


def test_a_host_that_waits_for_the_others_can_be_stopped(job, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        keys = {"master_addr": "127.0.0.1", "master_port": probe.getsockname()[1]}
    arguments = job("", num_nodes=3, **keys)
    with launched(arguments, tmp_path) as first:
        wait_until(lambda: psutil.Process(first.pid).net_connections())
        with launched(arguments, tmp_path) as peer:
            wait_until(lambda: psutil.Process(peer.pid).net_connections())
            peer.terminate()
            assert peer.wait(TIMEOUT) in (143, -signal.SIGTERM)


def test_an_agent_obeys_no_launcher_that_lacks_its_key(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        briefing = ConnectInfo("127.0.0.1", listener.getsockname()[1], "the-key")
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(entry.command("agent", "host"), **pipes) as agent:
            task = JobRequest("train", {}, {}, str(tmp_path), {}, "cpu", None, None)
            agent.stdin.write(sized(briefing) + sized(task))
            agent.stdin.flush()
            channel = Channel(listener.accept()[0])
            channel.send(Challenge("nonce"))
            hello = channel.receive()
            channel.send(Welcome(hello.proof))
            assert (channel.receive(), "the-key" in repr(hello)) == (None, False)
            assert b"is not the launcher" in agent.stderr.read()


def test_a_taken_port_and_hosts_that_are_nowhere_are_refused(job, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run_script("deepy.py", *job("", master_port=taken.getsockname()[1]), cwd=tmp_path)
    assert (result.returncode, result.stderr[:41]) == (
        2,
        "error: master_port: cannot listen on port",
    )
    result = run_script("deepy.py", *job("", num_nodes=2), cwd=tmp_path)
    assert (result.returncode, "nothing says where the hosts are" in result.stderr) == (2, True)
