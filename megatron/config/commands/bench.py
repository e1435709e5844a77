"""Settings of `deepy bench`."""

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from megatron.config.section import LocalPath, Section


class BenchConfig(Section):
    """Benchmark"""

    bench_warmup_steps: NonNegativeInt = 3
    """Steps before the timed ones. The first compiles."""
    bench_steps: PositiveInt = 10
    """Steps to time."""
    bench_seconds: PositiveFloat | None = None
    """Time steps until they add up to this long, in place of `bench_steps`."""
    bench_output: LocalPath | None = None
    """A file that receives the results as JSON."""
