"""deepy beside its peers: the same weights, tokens, precision, clipping and optimizer.

Each side runs in fresh processes. A row is printed only if all sides reached the same losses.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from megatron.data.synthetic import SyntheticSamples
from megatron.mpu.startup import LOOPBACK_INTERFACE

ROOT = Path(__file__).resolve().parents[1]
PEERS = {"deepspeed": "+ DeepSpeed ZeRO-1", "compile": "+ `torch.compile`"}
SEED, WARMUP = 1234, 2
LOSS_TOLERANCE = {"fp32": 1e-3, "bf16": 5e-2}


def pythia(layers: int, hidden: int, heads: int) -> dict[str, Any]:
    return {
        "model_type": "gpt_neox",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "intermediate_size": 4 * hidden,
        "vocab_size": 50304,
    }


SHAPES: dict[str, dict[str, Any]] = {
    "pythia-14M": pythia(6, 128, 4),
    "pythia-70M": pythia(6, 512, 8),
    "pythia-160M": pythia(12, 768, 12),
    "pythia-1.4B": pythia(24, 2048, 16),
    "llama-56M": {
        "model_type": "llama",
        "num_hidden_layers": 8,
        "hidden_size": 512,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "intermediate_size": 1408,
        "vocab_size": 32000,
    },
}
MAKE_MODEL = """
import json, sys, torch, transformers
torch.manual_seed(0)
config = transformers.AutoConfig.for_model(**json.loads(sys.argv[1]))
transformers.AutoModelForCausalLM.from_config(config).save_pretrained(sys.argv[2])
"""


def run(command: list[Any], ranks: int) -> None:
    environment = os.environ | {
        "OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // ranks, 1)),
        "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        # DeepSpeed builds an extension with the `ninja` of its environment.
        "PATH": f"{Path(command[0]).parent}{os.pathsep}{os.environ['PATH']}",
    }
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"error: {' '.join(map(str, command))} failed:\n{done.stderr[-4000:]}")


def measure_deepy(folder: Path, job: dict[str, Any], options: argparse.Namespace) -> dict[str, Any]:
    config = {
        "load": str(folder / "model"),
        "seed": SEED,
        "device": options.device,
        "num_gpus": options.ranks,
        "precision": options.precision,
        "zero_optimization": {"stage": 1},
        "seq_length": options.length,
        "train_micro_batch_size_per_gpu": options.micro_batch,
        "gradient_accumulation_steps": options.accumulation,
        "optimizer": {"type": "AdamW", "params": job["adamw"]},
        "weight_decay": job["weight_decay"],
        "gradient_clipping": job["clipping"],
        "lr_decay_style": "constant",
        "warmup": 0,
        "bench_warmup_steps": WARMUP,
        "bench_steps": options.steps,
        "bench_output": str(folder / "result.json"),
    }
    (folder / "deepy.json").write_text(json.dumps(config))
    run([sys.executable, ROOT / "deepy.py", "bench", folder / "deepy.json"], options.ranks)
    return json.loads((folder / "result.json").read_text())


def measure_peer(peer: str, folder: Path, options: argparse.Namespace) -> dict[str, Any]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={options.ranks}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    script = ROOT / "benchmarks/peer_transformers.py"
    run([options.peer_python, *launcher, script, peer, folder], options.ranks)
    return json.loads((folder / "result.json").read_text())


def row(shape: str, folder: Path, options: argparse.Namespace) -> str:
    described = SHAPES[shape] | {"max_position_embeddings": options.length}
    run([options.peer_python, "-c", MAKE_MODEL, json.dumps(described), folder / "model"], 1)
    job = {
        "adamw": {"lr": 1e-4, "betas": [0.9, 0.95], "eps": 1e-8},
        "weight_decay": 0.1,
        "clipping": 1.0,
        "warmup": WARMUP,
    } | {
        key: getattr(options, key) for key in ("device", "precision", "micro_batch", "accumulation")
    }
    (folder / "job.json").write_text(json.dumps(job))
    dealt = (WARMUP + options.steps, options.accumulation, options.ranks, options.micro_batch)
    samples = SyntheticSamples(SEED, options.length, described["vocab_size"])
    tokens, labels = samples.read(np.arange(np.prod(dealt)))
    np.save(folder / "tokens.npy", np.hstack([tokens, labels[:, -1:]]).reshape(*dealt, -1))

    ours = measure_deepy(folder, job, options)
    rate = f"{ours['tokens_per_second']:,.0f}"
    cells = [shape, str(options.ranks), f"{rate} tokens/s, {ours['peak_memory'] / 2**30:.1f} GiB"]
    for peer in options.peers:
        theirs = measure_peer(peer, folder, options)
        if not np.allclose(ours["losses"], theirs["losses"], 0, LOSS_TOLERANCE[options.precision]):
            sys.exit(
                f"error: {shape}: our losses {ours['losses']} are not {peer}'s {theirs['losses']}"
            )
        speed = theirs["median_step_seconds"] / ours["median_step_seconds"]
        cells.append(
            f"{speed:.2f}x speed, {ours['peak_memory'] / theirs['peak_memory']:.2f}x memory"
        )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["pythia-14M"])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--peer-python", default=sys.executable, help="of the peers' environment")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=LOSS_TOLERANCE, default="fp32")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--micro-batch", type=int, default=4)
    parser.add_argument("--accumulation", type=int, default=1)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    options.peer_python = Path(options.peer_python).absolute()
    names = [f"against `transformers` {PEERS[peer]}" for peer in options.peers]
    print(
        f"| Model | Ranks | deepy | {' | '.join(names)} |\n{'|---' * (3 + len(names))}|", flush=True
    )
    for shape in options.shapes:
        with tempfile.TemporaryDirectory() as folder:
            print(row(shape, Path(folder), options), flush=True)


if __name__ == "__main__":
    main()
