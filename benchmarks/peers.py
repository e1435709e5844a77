"""deepy beside its peers: the same weights, tokens, precision, clipping and optimizer.

Each side runs in fresh processes. A row is printed only if all sides reached the same losses,
within 1e-3 in fp32. Memory on a CPU is a rank's peak resident size. For a GPU, add
`--device cuda --precision bf16 --length 2048`.

deepspeed      ZeRO-1, fused AdamW, overlapped communication
compile        the whole model and its loss compiled, autocast, fused AdamW
liger          (GPU) Liger's norm, rotary, SwiGLU and loss, with loss chunks as large as ours
liger-compile  (GPU) Liger's loss below a compiled model
megatron-core  (GPU) its fusions and distributed optimizer, and Transformer Engine if installed
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from allocator import use_fastest_allocator
from peer_comparison import (
    LOSS_TOLERANCE,
    PEERS,
    SHAPES,
    Comparison,
    installed_peers,
    rank_environment,
    rate_and_memory,
)
from turns import free_port

ROOT = Path(__file__).resolve().parents[1]


def run(command: list[Any], ranks: int) -> None:
    threads = {"OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // ranks, 1))}
    environment = os.environ | rank_environment(command[0]) | threads
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"error: {' '.join(map(str, command))} failed:\n{done.stderr[-4000:]}")


def row(comparison: Comparison, peers: list[str]) -> str:
    ranks = comparison.ranks
    comparison.write_inputs()
    run(comparison.make_model, 1)
    run([sys.executable, ROOT / "deepy.py", "bench", comparison.deepy_config], ranks)
    cells = [comparison.shape, str(ranks), rate_and_memory(comparison.result("deepy"))]
    for peer in peers:
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        run([comparison.peer_python, *launcher, *comparison.peer_arguments(peer)], ranks)
        try:
            cells.append(comparison.against(peer))
        except ValueError as error:
            sys.exit(f"error: {comparison.shape}: {error}")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["pythia-14M"])
    parser.add_argument("--peers", nargs="+", choices=PEERS, help="by default all installed ones")
    parser.add_argument("--peer-python", default=sys.executable, help="of the peers' environment")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=LOSS_TOLERANCE, default="fp32")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--micro-batch", type=int, default=4)
    parser.add_argument("--accumulation", type=int, default=1)
    parser.add_argument("--peer-micro-batch", type=int, help="they accumulate to the same batch")
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--steps", type=int, default=5)
    options = vars(parser.parse_args())
    options["peer_python"] = Path(options["peer_python"]).absolute()
    installed = installed_peers(options["peer_python"], options["device"])
    shapes, peers = options.pop("shapes"), options.pop("peers") or installed
    if not peers or set(peers) - set(installed):
        parser.error(
            f"on {options['device']}, {options['peer_python']} can run these peers: "
            f"{', '.join(installed) or 'none'}. See requirements/peers.txt."
        )
    if options["micro_batch"] * options["accumulation"] % (options["peer_micro_batch"] or 1):
        parser.error("--peer-micro-batch must divide --micro-batch x --accumulation")

    names = [f"against {PEERS[peer].title}" for peer in peers]
    print(f"| Model | Ranks | deepy | {' | '.join(names)} |")
    print(f"{'|---' * (3 + len(names))}|", flush=True)
    for shape in shapes:
        with tempfile.TemporaryDirectory() as folder:
            print(row(Comparison(shape, Path(folder), **options), peers), flush=True)


if __name__ == "__main__":
    use_fastest_allocator()
    main()
