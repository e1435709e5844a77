"""Where a profiled step's time goes, from the `rank<N>.operators.json` that `profile` writes."""

import argparse
import json
import re
from collections import Counter
from pathlib import Path

# The first pattern found in a kernel's name wins. Inductor names a kernel after the operators
# around it, such as a matmul, so its prefixes come first.
KINDS = {
    "compiled": r"^triton_(poi|red|per)|^graph_\d|Compiled",
    "collectives": r"nccl|gloo|c10d",
    "attention": r"flash|fmha|sdpa|attention",
    "matmuls": r"gemm|nvjet|cutlass|cublas|mm_?$",
    "loss": r"softmax|cross_?entropy",
    "optimizer": r"adam|multi_tensor|foreach",
}


def kernel_times(operators: Path) -> tuple[Counter[str], int]:
    """Each kernel's microseconds, and the number of launches. On a CPU, each operator's."""
    rows = json.loads(operators.read_text())
    # An operator's row repeats the time of its kernels, whose own rows have no host time.
    kernels = [row for row in rows if row["device_microseconds"] and not row["host_microseconds"]]
    times: Counter[str] = Counter()
    for row in kernels or rows:
        times[row["name"]] += row["device_microseconds" if kernels else "host_microseconds"]
    return times, sum(row["calls"] for row in kernels or rows)


def summary(operators: Path) -> str:
    times, launches = kernel_times(operators)
    kinds: Counter[str] = Counter()
    for name, microseconds in times.items():
        found = (kind for kind, pattern in KINDS.items() if re.search(pattern, name, re.IGNORECASE))
        kinds[next(found, "other")] += microseconds
    shares = ", ".join(f"{kind} {time / times.total():.0%}" for kind, time in kinds.most_common())
    return f"{shares}; {launches:,} launches in {times.total() / 1e3:,.0f} ms"


def costliest(operators: Path, count: int = 30) -> str:
    times = kernel_times(operators)[0].most_common(count)
    return "\n".join(f"{time / 1e3:10.2f} ms  {name[:120]}" for name, time in times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", type=Path)
    path = parser.parse_args().operators
    print(summary(path), costliest(path), sep="\n")
