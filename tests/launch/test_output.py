"""Reading a rank's output."""

import os
import resource
from contextlib import ExitStack

import pytest

from megatron.launch.ipc.output import OutputReader


@pytest.mark.parametrize("terminal", [None, [80, 24]])
def test_output_is_read_from_a_descriptor_above_1023(terminal):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < 2048:
        pytest.skip("the hard limit on open files is below 2,048")
    received = []
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        for _ in range(1024):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        reader = OutputReader(received.append, terminal)
        stack.callback(os.close, reader.write_fd)
        os.write(reader.write_fd, b"a line\n")
        reader.drain()
    assert reader.write_fd > 1023 and received == [b"a line\n"]
