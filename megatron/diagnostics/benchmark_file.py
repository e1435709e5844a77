"""The file that `bench_output` names."""

import json
from pathlib import Path

from megatron.config import Config
from megatron.config.parsing.inputs import config_inputs
from megatron.storage.outputs import OutputFile, digest


def benchmark_file(config: Config, ranks: int, overwrite: bool) -> OutputFile | None:
    """The same config on as many ranks is the same work, though its times differ."""
    if not config.bench.bench_output:
        return None
    return OutputFile(
        Path(config.bench.bench_output),
        "bench_output",
        overwrite,
        config_inputs(config.settings),
        command="bench",
        work=digest("bench", config.resolved() | {"bench_output": None}, ranks),
        opening=rb'\{\n "steps": ',
        essence=lambda path: json.loads(path.read_bytes())["losses"],
    )
