"""Every file of a checkpoint cut short, bit-flipped or removed in turn.

    python benchmarks/checkpoint_damage.py [--flips N]

Two ZeRO-1 ranks save steps 2 and 4. After each harm to step 4 or to `latest` they start as a run
does, and all that they then hold is compared with what they hold from an unharmed folder. Half of
a safetensors file's flips fall in its header.
"""

import argparse
import gc
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch.distributed as dist

from benchmarks.checkpoint_job import job_in
from megatron.checkpoint.native.format import tensor_checksum
from megatron.checkpoint.state import owned_blocks
from megatron.config import Settings
from megatron.training.loop import train
from megatron.training.starting import start_run
from tests.support.harness import run_ranks

PASSED_OVER = "named, and the step before was loaded"
NAMED = "named, and the newest step was loaded"
HARMLESS = "left every loaded value as it was"
SILENT = "loaded silently"
FLIPS = 16


def measure(folder: Path, flips: int = FLIPS) -> Iterator[str]:
    by_file = outcomes(folder, flips)
    total = sum(by_file.values(), Counter())
    yield f"damage: {total.total()} harms to {len(by_file)} files, {total[SILENT]} {SILENT}"
    for name, counts in by_file.items():
        yield f"  {name}: {'; '.join(f'{count} {outcome}' for outcome, count in counts.items())}"


def outcomes(folder: Path, flips: int) -> dict[str, Counter[str]]:
    """For each file. Ranks that disagree count as a silent load."""
    settings = job_in(folder, checkpoint_factor=2, zero_optimization={"stage": 1})
    first, second = run_ranks(2, _harm_each_file, settings, flips)
    return {
        name: Counter(a if a == b else SILENT for a, b in zip(own, second[name], strict=True))
        for name, own in first.items()
    }


def _harm_each_file(settings: Settings, flips: int) -> dict[str, list[str]]:
    with redirect_stdout(StringIO()):
        train(settings)
    gc.freeze()  # or most of the time goes to looking through PyTorch's objects
    root = Path(settings.values["save"])
    _put(root / "latest", b"global_step2")
    before, _ = _start(settings)
    _put(root / "latest", b"global_step4")
    newest, _ = _start(settings)
    assert newest != before
    files = [root / "latest", *sorted(p for p in root.glob("global_step4/**/*") if p.is_file())]
    results: dict[str, list[str]] = {}
    for path, content in {path: path.read_bytes() for path in files}.items():
        own = results[str(path.relative_to(root))] = []
        for version in _harmed(path.name, content, flips):
            _put(path, version)
            state, faults = _start(settings)
            is_named = any(str(path) in fault for fault in faults)
            if state == newest:
                own.append(NAMED if is_named else HARMLESS)
            else:
                own.append(PASSED_OVER if state == before and is_named else SILENT)
        _put(path, content)
    return results


def _start(settings: Settings) -> tuple[object, list[str]]:
    run, engine = start_run(settings)
    values = [tensor_checksum(block.values) for block in owned_blocks(engine, with_optimizer=True)]
    return (values, run.start, run.lineage), [*run.faults.values()]


def _harmed(name: str, content: bytes, flips: int) -> Iterator[bytes | None]:
    yield from (None, b"", content[: len(content) // 2], content[:-1])
    rng, header = random.Random(name), len(content)
    if name.endswith(".safetensors"):
        header = 8 + int.from_bytes(content[:8], "little")
    for number in range(flips):
        at = rng.randrange(header if number % 2 else len(content))
        yield content[:at] + bytes([content[at] ^ 1 << rng.randrange(8)]) + content[at + 1 :]


def _put(path: Path, content: bytes | None) -> None:
    dist.barrier()
    if dist.get_rank() == 0:
        path.unlink() if content is None else path.write_bytes(content)
    dist.barrier()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--flips", type=int, default=FLIPS, help="of one bit, in each file")
    with tempfile.TemporaryDirectory() as folder:
        print(*measure(Path(folder), parser.parse_args().flips), sep="\n")


if __name__ == "__main__":
    main()
