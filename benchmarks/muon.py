"""The time of Muon's update on 24 layers and 4 ranks, in this checkout and in another.

    python benchmarks/muon.py [--against CHECKOUT] [--hidden 64 128 256 512] [--device cpu]

Both start from the same weights and get the same gradients. The time is that of the optimizer's
step on the slowest rank, as the median over the steps. `difference` is between the two checkouts'
changes of the weights, relative to the change.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

ROOT = Path(__file__).resolve().parents[1]


def measure(options: argparse.Namespace, hidden: int) -> dict:
    """On each rank. `megatron` is that of the checkout in PYTHONPATH."""
    from megatron.backends import backend_of
    from megatron.config import Config
    from megatron.engines import ShardedModel, engine_for
    from megatron.mpu.startup import join_job

    config = Config.from_values(
        {
            "num_layers": options.layers,
            "hidden_size": hidden,
            "num_attention_heads": 4,
            "max_position_embeddings": 16,
            "optimizer": {"type": "Muon", "params": {"lr": 0.01}},
            "zero_optimization": {"stage": options.zero},
            "model_parallel_size": options.tensor,
            "precision": options.precision,
            "device": options.device,
            "compile": False,
        }
    )
    mesh, device = join_job(config)
    model = ShardedModel(config, 128, mesh, device, training=True)
    model.initialize()
    shards, optimizer = model.shards, engine_for(model, config.optim.schedule(100)).optimizer
    initial = torch.cat([shard.values.flatten() for shard in shards])
    divisor, skip = (torch.tensor(x, device=device) for x in (2.0, False))
    backend, times = backend_of(device.type), []
    for step in range(1 + options.steps):
        torch.manual_seed(step * options.ranks + mesh.world.rank)
        for shard in shards:
            shard.values.grad = torch.randn_like(shard.values)
        backend.synchronize()
        dist.barrier(mesh.host.group)
        wall, cpu = time.perf_counter(), time.process_time()
        optimizer.step(divisor, skip)
        backend.synchronize()
        spent = torch.tensor([time.perf_counter() - wall, time.process_time() - cpu])
        times.append([float(mesh.host.max_(spent[:1])), float(mesh.host.sum_(spent[1:]))])
    wall, cpu = map(statistics.median, zip(*times[1:], strict=True))
    change = torch.cat([shard.values.flatten() for shard in shards]) - initial
    return {"wall": wall, "cpu": cpu, "change": change.cpu()}


def run_rank(rank: int, options: argparse.Namespace) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(options.ranks))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    backend = "nccl" if options.device == "cuda" else "gloo"
    store = f"file://{options.folder}/store"
    dist.init_process_group(backend, store, rank=rank, world_size=options.ranks)
    results = [measure(options, hidden) for hidden in options.hidden]
    if rank == 0:
        torch.save(results, Path(options.folder, "results.pt"))
    dist.destroy_process_group()


def run_checkout(checkout: Path, options: argparse.Namespace) -> list[dict]:
    with tempfile.TemporaryDirectory() as folder:
        job = json.dumps(vars(options) | {"folder": folder})
        environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
        subprocess.run([sys.executable, __file__, "--job", job], env=environment, check=True)
        return torch.load(Path(folder, "results.pt"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", help="the folder of another checkout")
    parser.add_argument("--hidden", type=int, nargs="+", default=[64, 128, 256, 512])
    for name, default in {"layers": 24, "ranks": 4, "zero": 1, "tensor": 1, "steps": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        import megatron.engines  # noqa: F401  (once, for all the ranks)

        job = argparse.Namespace(**json.loads(options.job))
        torch.multiprocessing.start_processes(run_rank, (job,), job.ranks, start_method="fork")
        return
    ours = run_checkout(ROOT, options)
    theirs = run_checkout(Path(options.against).resolve(), options) if options.against else ours
    print("| hidden | ms | other checkout, ms | ratio | ratio of CPU time | difference |")
    print("|---" * 6 + "|")
    for hidden, new, old in zip(options.hidden, ours, theirs, strict=True):
        difference = (new["change"] - old["change"]).norm() / old["change"].norm()
        beside = (
            f"{1000 * old['wall']:.0f} | {new['wall'] / old['wall']:.2f} | "
            f"{new['cpu'] / old['cpu']:.2f} | {difference:.0e}"
        )
        print(f"| {hidden} | {1000 * new['wall']:.0f} | {beside if options.against else '| | |'} |")


if __name__ == "__main__":
    main()
