"""`deepy verify`: a few steps on the config's layout, each checked against one process."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from megatron import print_rank_0
from megatron.backends import readable
from megatron.config import Config, Settings
from megatron.diagnostics.assembly import TensorPart, assemble, held_blocks
from megatron.diagnostics.reference import FP32, Comparison, Reference, start
from megatron.diagnostics.shrunken_config import scaled_down
from megatron.diagnostics.step_setup import StepSetup, fresh_start
from megatron.engines import TorchEngine
from megatron.engines.gradients import gradient_of
from megatron.errors import UserError
from megatron.mpu import Axis
from megatron.mpu.mesh import new_host_axis
from megatron.mpu.startup import join_job, world_size
from megatron.training.summary import describe

_TOLERANCES = {"fp32": 1e-4, "fp16": 2e-2, "bf16": 1e-1, "fp8": 3e-1}
_DEFAULT_STEPS, _MAX_OVERFLOWS = 3, 50
_TIMEOUT = timedelta(days=1)  # one rank does the whole job's step


def verify(
    settings: Settings,
    steps: int | None = None,
    small: bool = False,
    fp32: bool = False,
    tolerance: float | None = None,
) -> None:
    """Compare the layout with one process. Raises `UserError` on rank 0 if they differ."""
    steps = _DEFAULT_STEPS if steps is None else steps
    if steps < 1 or not (tolerance is None or tolerance > 0):
        raise UserError("--steps and --tolerance must be above 0")
    config, weights = fresh_start(settings)
    config = config.updated(**_comparable(config, steps) | (FP32 if fp32 else {}))
    if small:
        config, weights = scaled_down(config, world_size()), None
    tolerance = tolerance or _tolerance(config)
    try:
        comparisons = _compare(StepSetup(config, weights, world_size()), steps, tolerance)
    except torch.OutOfMemoryError:
        raise UserError(
            "out of memory. Rank 0 holds the whole model in fp32 beside its own part: add --small."
        ) from None
    if comparisons:
        _conclude(comparisons, tolerance, config)


def _comparable(config: Config, steps: int) -> dict[str, Any]:
    """The keys for full-sized updates from step 1, and no maths that depends on the layout."""
    changes: dict[str, Any] = {"train_iters": steps + _MAX_OVERFLOWS, "train_epochs": None}
    changes |= {"warmup": 0, "eval_iters": 0, "eval_iters_per_dataset": None}
    if config.model.attention_dropout:
        print_rank_0("note: attention_dropout is off, since its masks depend on the layout")
        changes["attention_dropout"] = 0
    if config.optim.optimizer_spec.is_quantized:
        print_rank_0("note: AdamW stands in for 8-bit Adam, whose rounding depends on the layout")
        optimizer = {"type": "adamw", "params": config.optim.optimizer.params}
        changes |= {"optimizer": optimizer, "use_bnb_optimizer": None}
    return changes


def _tolerance(config: Config) -> float:
    name = _coarsest_dtype(config)
    # Rounding sends the tokens of a near tie to another expert.
    return _TOLERANCES[name] * (3 if config.model.is_moe and name in ("fp16", "bf16") else 1)


def _coarsest_dtype(config: Config) -> str:
    precision = config.precision
    formats = [precision.compute, precision.gradients(config.parallel.zero_optimization.stage)]
    formats += ["fp16"] * precision.allow_tf32  # as many bits
    return "fp8" if precision.fp8 else max(formats, key=_TOLERANCES.__getitem__)


def _compare(setup: StepSetup, steps: int, tolerance: float) -> list[Comparison]:
    """Compare steps up to the first mismatch. The result is empty except on rank 0."""
    config = setup.config
    mesh, device = join_job(config)
    ranks = new_host_axis(_TIMEOUT)
    for line in describe(config, setup.vocab_size, mesh.layout, setup.batching):
        print_rank_0(line)
    reference = Reference(setup, device) if ranks.rank == 0 else None
    _any(ranks, False)
    engine = start(setup, mesh, device)
    tokens = "real" if setup.run else "synthetic"
    print_rank_0(f"device: {engine.model.description}; {tokens} tokens\n")
    print_rank_0("step  loss      one process  difference  largest gradient difference")
    comparisons: list[Comparison] = []
    batches = setup.batches(engine.model, setup.batching)
    for step in range(1, steps + _MAX_OVERFLOWS + 1):
        engine.accumulate(next(batches))
        blocks = _gradient_blocks(engine)
        result = engine.update()
        if result.skipped and engine.model.dtype == torch.float16:
            if reference:
                reference.skip()  # the loss scale is still coming down
            continue
        if not reference:
            dist.send_object_list([blocks], group=ranks.group, group_dst=0)
        else:
            layout = assemble(_from_all_ranks(blocks, ranks))
            comparisons.append(
                reference.follow(layout, float(result.loss), float(result.grad_norm))
            )
            print(_row(step, comparisons[-1]), flush=True)
        is_over = len(comparisons) == steps or any(c.mismatch(tolerance) for c in comparisons)
        if _any(ranks, is_over):
            return comparisons
    raise UserError(f"over {_MAX_OVERFLOWS} steps overflowed fp16. Try --fp32, or bf16.")


def _gradient_blocks(engine: TorchEngine) -> list[TensorPart]:
    scale = float(engine.gradient_scale)
    return held_blocks(
        engine.model.trained_shards, lambda shard: readable(gradient_of(shard)) / scale
    )


def _from_all_ranks(own: list[TensorPart], ranks: Axis) -> Iterator[TensorPart]:
    """Receive the parts of one rank at a time, to bound rank 0's memory."""
    yield from own
    for rank in range(1, ranks.size):
        received: list[Any] = [None]
        dist.recv_object_list(received, group=ranks.group, group_src=rank)
        yield from received[0]


def _any(ranks: Axis, condition: bool) -> bool:
    return bool(ranks.max_(torch.tensor(int(condition))))


def _row(step: int, comparison: Comparison) -> str:
    name, difference = comparison.worst_gradient
    return (
        f"{step:<6}{comparison.loss:<10.6f}{comparison.expected_loss:<13.6f}"
        f"{comparison.loss_difference:<12.1e}{difference:.1e} in {name}"
    )


def _conclude(comparisons: list[Comparison], tolerance: float, config: Config) -> None:
    losses = max(comparison.loss_difference for comparison in comparisons)
    gradients = max(comparison.worst_gradient[1] for comparison in comparisons)
    print(
        f"\nlargest differences: loss {losses:.1e}, gradient {gradients:.1e}; "
        f"tolerance {tolerance:.0e}"
    )
    if mismatch := comparisons[-1].mismatch(tolerance):
        advice = "Switch the layout's keys off one by one to find the cause."
        if _coarsest_dtype(config) != "fp32":
            advice = "Run it again with --fp32, to tell a bug from rounding."
        raise UserError(f"the layout does not match one process: {mismatch}. {advice}")
    print("the layout matches one process", flush=True)
