"""One rank of a peer: a `transformers` model under DeepSpeed ZeRO-1, or under `torch.compile`.

`benchmarks/peers.py` starts it, in the peers' own environment. It imports nothing of deepy.
"""

import argparse
import json
import os
import resource
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from transformers import AutoModelForCausalLM

Step = Callable[[Tensor], Tensor]
"""From a rank's [micro-batches, rows, length + 1] tokens to its mean loss, with the update made."""


def adamw(model: torch.nn.Module, job: dict[str, Any]) -> torch.optim.AdamW:
    groups: list[dict[str, Any]] = [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, **job["adamw"], weight_decay=job["weight_decay"], fused=True)


def loss_of(model: Any, tokens: Tensor) -> Tensor:
    targets = tokens[:, 1:].contiguous()
    return model(tokens[:, :-1], labels=targets, shift_labels=targets, use_cache=False).loss


def under_deepspeed(model: torch.nn.Module, job: dict[str, Any], device: torch.device) -> Step:
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": job["micro_batch"],
        "gradient_accumulation_steps": job["accumulation"],
        "gradient_clipping": job["clipping"],
        "bf16": {"enabled": job["precision"] == "bf16"},
        # Buckets no larger than the model: the default ones alone would take 2 GB.
        "zero_optimization": {
            "stage": 1,
            "overlap_comm": device.type == "cuda",
            "reduce_bucket_size": min(sum(p.numel() for p in model.parameters()), 5 * 10**8),
        },
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=adamw(model, job), config=config)

    def step(batch: Tensor) -> Tensor:
        losses = []
        for tokens in batch:
            loss = loss_of(engine, tokens)
            engine.backward(loss)
            engine.step()
            losses.append(loss.detach())
        return torch.stack(losses).mean()

    return step


def compiled(model: torch.nn.Module, job: dict[str, Any], device: torch.device) -> Step:
    optimizer = adamw(model, job)
    shared = None
    if dist.get_world_size() > 1:
        shared = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    fast = torch.compile(shared or model)

    def step(batch: Tensor) -> Tensor:
        losses = []
        for number, tokens in enumerate(batch, 1):
            with shared.no_sync() if shared and number < len(batch) else nullcontext():
                with torch.autocast(device.type, torch.bfloat16, job["precision"] == "bf16"):
                    loss = loss_of(fast, tokens)
                (loss / len(batch)).backward()
            losses.append(loss.detach())
        torch.nn.utils.clip_grad_norm_(model.parameters(), job["clipping"], foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).mean()

    return step


PEERS = {"deepspeed": under_deepspeed, "compile": compiled}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("folder", type=Path, help="holds job.json, tokens.npy and model/")
    arguments = parser.parse_args()
    folder = arguments.folder
    job = json.loads((folder / "job.json").read_text())
    on_gpu = job["device"] == "cuda"
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    model = AutoModelForCausalLM.from_pretrained(
        folder / "model", dtype=torch.float32, attn_implementation="sdpa"
    )
    step = PEERS[arguments.peer](model.to(device).train(), job, device)

    batches = torch.from_numpy(np.load(folder / "tokens.npy")[:, :, dist.get_rank()]).to(device)
    seconds, losses = [], []
    for batch in batches:
        began = time.perf_counter()
        loss = step(batch).float()
        if on_gpu:
            torch.cuda.synchronize()
        slowest = torch.tensor(time.perf_counter() - began, device=device)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        dist.all_reduce(loss)
        seconds.append(float(slowest))
        losses.append(float(loss) / dist.get_world_size())
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    result = {
        "median_step_seconds": statistics.median(seconds[job["warmup"] :]),
        "peak_memory": torch.cuda.max_memory_allocated() if on_gpu else resident,
        "losses": losses,
    }
    if dist.get_rank() == 0:
        (folder / "result.json").write_text(json.dumps(result))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
