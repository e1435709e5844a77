"""Alerts about the job: on the console, in `log_dir`, and by `on_failure` and `on_finish`."""

import os
import signal
import socket
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

from megatron.config import LaunchConfig
from megatron.launch.ipc.channel import in_background
from megatron.launch.ipc.messages import JobResult
from megatron.launch.ipc.output import AsyncWriter, write_all
from megatron.launch.ipc.signals import signal_group

COMMAND_SECONDS = 60
_MAX_MESSAGE_BYTES = 16_000
# The command may hold a token, so it reaches the shell in a variable, unseen in a process list.
_SHELL = ["/bin/sh", "-c", 'line=$DEEPY_COMMAND; unset DEEPY_COMMAND; eval "$line"']


class Alerts:
    def __init__(self, launch: LaunchConfig, trains: bool, log_dir: str | None) -> None:
        self.console = AsyncWriter(may_drop=trains)
        """Writer of the ranks' output. Only training's may be dropped; others' is their result."""
        self._commands = {k: getattr(launch, k) for k in ("on_failure", "on_finish") if trains}
        self._copy = log_dir and Path(log_dir, f"{socket.gethostname()}_stderr.txt")
        self._screen, self._file = AsyncWriter(), AsyncWriter()
        self._running: list[threading.Thread] = []

    def log(self, line: str) -> None:
        data = f"{line}\n".encode(errors="replace")
        self._screen.put(self._print, data)
        self._file.put(self._append, data)

    def warn(self, event: str, status: int, text: str) -> None:
        self.log(f"warning: {text}")
        self._run("on_failure", event, status, text)

    def ended(self, result: JobResult, leads: bool) -> None:
        """Report the job's result. In a rendezvous, only the host that `leads` runs commands."""
        status, text = result.status, result.text
        if status and not result.is_halt:
            self.log(f"error: {text}")
            key, event = "on_failure", "failed"
        else:
            if status:
                self.log(text)
            key, event = "on_finish", "stopped" if result.is_halt else "finished"
        if leads:
            self._run(key, event, status, text or "finished")
        for thread in self._running:
            thread.join()
        self.flush()

    def flush(self) -> None:
        self.console.flush()
        self._screen.flush()
        self._file.flush()

    def _print(self, data: bytes) -> None:
        self.console.flush()
        write_all("stderr", data)

    def _append(self, data: bytes) -> None:
        """Append from a subprocess: a process with a thread stuck on a frozen disk cannot exit."""
        if self._copy:
            quiet = subprocess.DEVNULL
            command = ["/bin/sh", "-c", 'cat >> "$0"', str(self._copy)]
            subprocess.run(command, input=data, stdout=quiet, stderr=quiet, start_new_session=True)

    def _run(self, key: str, event: str, status: int, text: str) -> None:
        if command := self._commands.get(key):
            facts = {
                "DEEPY_COMMAND": command,
                "DEEPY_EVENT": event,
                "DEEPY_STATUS": str(status),
                "DEEPY_MESSAGE": text[:_MAX_MESSAGE_BYTES].encode(errors="replace").decode(),
            }
            self._running.append(in_background(self._execute, key, facts))

    def _execute(self, key: str, facts: dict[str, str]) -> None:
        """Run the user's command. Its failure is only a warning."""
        environment = os.environ | {name: text.replace("\0", "") for name, text in facts.items()}
        try:
            process = subprocess.Popen(
                _SHELL, env=environment, stdin=subprocess.DEVNULL, start_new_session=True
            )
        except (OSError, ValueError) as error:
            self.log(f"warning: {key} did not start: {error}")
            return
        with suppress(subprocess.TimeoutExpired):
            if status := process.wait(COMMAND_SECONDS):
                self.log(f"warning: {key} exited with status {status}")
            return
        signal_group(process.pid, signal.SIGKILL)
        process.wait()
        self.log(f"warning: {key} was ended after {COMMAND_SECONDS} s")
