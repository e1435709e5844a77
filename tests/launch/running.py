"""A job on the cluster of namespaces."""

import json
import os
import signal
import sys
from contextlib import suppress

import pytest

from tests.launch.cluster import wait_until
from tests.support.harness import ROOT, TIMEOUT


class Running:
    def __init__(self, cluster, folder):
        self.cluster, self.folder = cluster, folder
        self._idle = set(cluster.command_lines())

    def start(self, arguments, host="head", under=(), **options):
        command = [*under, sys.executable, ROOT / "deepy.py", *arguments]
        return self.cluster.start(host, *command, cwd=self.folder, **options)

    def ranks(self, count, *launchers):
        def all_are_up():
            for launcher in launchers:
                assert launcher.poll() is None, launcher.communicate()
            return len(list(self.folder.glob("seen*"))) == count

        wait_until(all_are_up)
        return [json.loads((self.folder / f"seen{rank}").read_text()) for rank in range(count)]

    def order(self, code=""):
        (self.folder / "next").write_text(code)
        (self.folder / "next").rename(self.folder / "order")

    def wait_for_file(self, name):
        path = self.folder / name
        return wait_until(lambda: path.exists() and path.read_text())

    def kill(self, host, word):
        [process] = (p for p in self.cluster.processes(host) if word in p.info["cmdline"][:4])
        process.kill()

    def end(self, launcher):
        output, errors = launcher.communicate(timeout=TIMEOUT)
        return launcher.returncode, output, errors

    def assert_nothing_is_left(self, seconds=30):
        def left():
            lines = self.cluster.command_lines()
            return {pid: line for pid, line in lines.items() if pid not in self._idle}

        with suppress(TimeoutError):
            wait_until(lambda: not left(), seconds)
        stragglers = left()
        for pid in stragglers:  # or they would fail the next test too
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        assert not stragglers, stragglers


def through(*names):
    return pytest.mark.parametrize("launcher", names, indirect=True)
