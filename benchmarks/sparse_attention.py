"""Time one layer's attention, forward and backward, against dense causal attention."""

import argparse
import math
import time
from typing import Any

import numpy as np
import torch

from megatron.backends import DTYPES, select_backend
from megatron.config import ModelConfig
from megatron.model.mixers.attention.core import AttentionCore
from megatron.model.mixers.attention.masked import MaskMetadataCache, Queries

WINDOW = {"sliding_window_width": 256}
CASES: dict[str, dict[str, Any]] = {
    "dense causal": {},
    "window 256": WINDOW,
    "window 256, alibi": WINDOW | {"pos_emb": "alibi"},
    "window 256, rpe": WINDOW | {"pos_emb": "rpe"},
    "local, 256 back": {"attention_config": ["local"], "sparsity_config": {"num_local_blocks": 32}},
    "sparse_fixed": {"attention_config": ["sparse_fixed"]},
    "sparse_variable": {"attention_config": ["sparse_variable"]},
    "bigbird": {"attention_config": ["bigbird"]},
    "bslongformer": {"attention_config": ["bslongformer"]},
    "bslongformer, late global": {
        "attention_config": ["bslongformer"],
        "sparsity_config": {"global_block_indices": [0, 500]},
    },
    "dense, alibi": {"pos_emb": "alibi"},
    "one document": {"document_length": math.inf},
    "documents of 1,000": {"document_length": 1000},
    "documents of 10": {"document_length": 10},
    "documents of 1,000, alibi": {"document_length": 1000, "pos_emb": "alibi"},
    "documents of 1,000, window 256": WINDOW | {"document_length": 1000},
    "dense, dropout": {"attention_dropout": 0.1},
    "one document, dropout": {"document_length": math.inf, "attention_dropout": 0.1},
}


def random_positions(length: int, mean_document: float) -> np.ndarray:
    """One row, in which each token starts a document with the same probability."""
    places, chance = np.arange(length), np.random.default_rng(0).random(length)
    return (places - np.maximum.accumulate(places * (chance < 1 / mean_document)))[None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", choices=DTYPES, default="fp32")
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--head-width", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="time only the cases whose name holds this")
    args = parser.parse_args()
    backend = select_backend(args.device)
    device, dtype = backend.claim_device(0), DTYPES[args.dtype]
    shape = (1, args.heads, args.length, args.head_width)
    query, key, value, gradient = (torch.randn(shape, device=device, dtype=dtype) for _ in range(4))
    # On one thread, processor time measures the same and is not disturbed by other programs.
    one_thread = device.type == "cpu" and torch.get_num_threads() == 1
    clock = time.process_time if one_thread else time.perf_counter

    def best_seconds(document_length: float | None = None, **settings: Any) -> float:
        config = ModelConfig(
            num_layers=1,
            hidden_size=args.heads * args.head_width,
            num_attention_heads=args.heads,
            max_position_embeddings=args.length,
            **settings,
        )
        core = AttentionCore(config, 0, 0, range(args.heads))
        table = torch.randn(config.rpe_num_buckets, args.heads, device=device, dtype=dtype) / 8
        leaves = [tensor.requires_grad_() for tensor in (query, key, value, table)]
        torch.compiler.reset()  # The cases together would pass the limit on recompilations.
        positions = random_positions(args.length, document_length) if document_length else None
        best = math.inf
        for _ in range(1 + args.repeats):  # The first pass builds the mask, and may compile.
            backend.synchronize()
            start = clock()
            metadata = None
            if positions is not None:  # Planned anew, as for each micro-batch.
                metadata = core.prepare(
                    MaskMetadataCache(Queries(args.length, device, positions=positions))
                )
            mixed = core(query, key, value, metadata=metadata, bias_table=table)
            torch.autograd.grad(mixed, leaves, gradient, allow_unused=True)
            backend.synchronize()
            best = min(best, clock() - start)
        return best

    print(f"{device}, {args.dtype}, {shape}, {torch.get_num_threads()} threads")
    seconds: dict[str, float] = {}
    for name, settings in CASES.items():
        if seconds and args.only not in name:
            continue
        seconds[name] = best_seconds(**settings)
        speedup = seconds["dense causal"] / seconds[name]
        print(f"{name:<32}{1000 * seconds[name]:9.1f} ms{speedup:7.1f}x", flush=True)


if __name__ == "__main__":
    main()
