"""The command: its options, its table and its verdict.

It trains small copies of the model on random tokens. For each kind of layer it takes the mean
absolute output and its change since step 0, and fits their log-log slopes against width and depth.
The copies have at most 8 experts. They leave out the task's head, LoRA, multi-token prediction,
and parameter groups that freeze weights or select blocks by number.
"""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from megatron.checkpoint import config_with, starting_point
from megatron.config import CheckpointConfig, Config, Settings, build_section
from megatron.config.parsing.inputs import config_inputs
from megatron.diagnostics.coordinate_check.curves import CHANGE, OUTPUT, Curves, curves_over
from megatron.diagnostics.coordinate_check.page import OPENING, render
from megatron.diagnostics.coordinate_check.sizes import reduced, resized, with_small_branches
from megatron.errors import UserError
from megatron.storage.outputs import OutputFile, digest

_WIDTHS = (64, 128, 256, 512)
_DEPTH_MULTIPLES = (1, 2, 4, 8)
_SEEDS = 3


def coordinate_check(
    settings: Settings,
    widths: Sequence[int] | None = None,
    depths: Sequence[int] | None = None,
    steps: int = 3,
    tolerance: float = 0.25,
    output: str = "coord_check.html",
    overwrite: bool = False,
) -> None:
    if steps < 1 or not 0 < tolerance < math.inf:
        raise UserError("--steps and --tolerance must be above 0")
    config = reduced(_config(settings))
    layers = config.model.num_layers
    widths = _checked("--widths", widths or _WIDTHS)
    depths = _checked("--depths", depths or [layers * times for times in _DEPTH_MULTIPLES])
    if len(widths) == len(depths) == 1:
        raise UserError("--widths or --depths needs two sizes to compare")
    if depths[0] % layers:
        raise UserError(f"--depths must be multiples of {layers}, to have every kind of layer")
    page = OutputFile(
        Path(output),
        "--output",
        overwrite,
        config_inputs(settings),
        command="coord-check",
        work=digest("coord-check", config.resolved(), widths, depths, steps, tolerance),
        opening=re.escape(OPENING).encode(),
    )
    page.check()
    base = (widths[0], depths[0])
    by_width = {width: resized(config, width, base[1], base) for width in widths}
    by_depth = {n: with_small_branches(resized(config, base[0], n, base)) for n in depths}
    print(
        f"widths {_listed(widths)}; depths {_listed(depths)}; {steps} steps of "
        f"{config.optim.optimizer_name} at a learning rate of {config.optim.lr:g}; "
        f"{'with' if config.model.use_mup else 'without'} muP",
        flush=True,
    )
    found = curves_over("width", by_width, steps, _SEEDS) if len(widths) > 1 else []
    found += curves_over("depth", by_depth, steps, _SEEDS) if len(depths) > 1 else []
    failed = [curves for curves in found if not curves.is_flat(tolerance)]
    verdict = _verdict(failed, tolerance, config)
    page.write([render(found, tolerance, verdict)])
    print("", *_table(found, tolerance), "", f"wrote {output}", sep="\n", flush=True)
    if failed:
        raise UserError(verdict)
    print(verdict)


def _config(settings: Settings) -> Config:
    if settings.describes_model:
        return Config.from_settings(settings)
    return config_with(settings, starting_point(build_section(CheckpointConfig, settings)))


def _checked(flag: str, given: Sequence[int]) -> list[int]:
    sizes = sorted(set(given))
    if sizes[0] < 1 or any(size % sizes[0] for size in sizes):
        raise UserError(f"{flag} must be positive multiples of the smallest, not {_listed(sizes)}")
    return sizes


def _listed(sizes: Sequence[int]) -> str:
    return ", ".join(map(str, sizes))


def _table(found: Sequence[Curves], tolerance: float) -> Iterator[str]:
    cells: dict[tuple[str, ...], str] = {
        (c.layer, c.axis, c.quantity): f"{c.slope:+.2f}{' ' if c.is_flat(tolerance) else '!'}"
        for c in found
    }
    layers, axes = (dict.fromkeys(key[at] for key in cells) for at in (0, 1))
    columns = [(axis, quantity) for axis in axes for quantity in (OUTPUT, CHANGE)]
    margin = max(map(len, layers))
    yield f"{'log-log slope':<{margin}}" + "".join(f"{f'{q} by {a} ':>19}" for a, q in columns)
    for layer in layers:
        row = "".join(f"{cells.get((layer, *column), ''):>19}" for column in columns)
        yield f"{layer:<{margin}}{row}".rstrip()


def _verdict(failed: Sequence[Curves], tolerance: float, config: Config) -> str:
    if not failed:
        return f"Every curve is flat: no slope is beyond {tolerance:g}."
    names = ", ".join(dict.fromkeys(f"{curves.layer} by {curves.axis}" for curves in failed))
    if not config.model.use_mup:
        remedy = "Set use_mup: true and mup_base_hidden_size."
    elif any(math.isnan(curves.slope) for curves in failed):
        remedy = "A slope of nan means that a curve stays at zero or overflows. Check lr."
    else:
        remedy = "Try a lower learning rate or larger --widths; see docs/reference/optimizers.md."
    return f"Not flat, with a slope beyond {tolerance:g}: {names}. {remedy}"
