"""One rank of `deepy bench`, which waits for its turn after the warm-up."""

from turns import wait_for_turn

from megatron.config.parsing.command_line import parse_settings
from megatron.diagnostics.benchmark import benchmark
from megatron.launch.rank import as_rank

if __name__ == "__main__":
    with as_rank():
        benchmark(parse_settings(None), after_warmup=wait_for_turn)
