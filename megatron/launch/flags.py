"""Each command's own flags, as keywords of `add_argument`."""

import argparse
from pathlib import Path
from typing import Any

from megatron.storage.outputs import OVERWRITE_FLAG, OVERWRITE_OPTIONS


def _positive(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError("write a whole number above 0")
    return int(text)


def _flag(text: str, metavar: str, **keywords: Any) -> dict[str, Any]:
    return {"help": text, "metavar": metavar, **keywords}


def _switch(text: str, **keywords: Any) -> dict[str, Any]:
    return {"help": text, "action": "store_true", **keywords}


WRITES = {OVERWRITE_FLAG: OVERWRITE_OPTIONS}
_EITHER = argparse.BooleanOptionalAction
PLAN = {
    "--world-size": _flag(
        "the number of ranks on all hosts together (default: the config's hosts, or the fewest "
        "ranks that its layout needs)",
        "N",
        type=int,
    ),
    "--device": _flag(
        "the hardware to plan for: h100, h200, b200, a100, a100-40gb, trn1, trn2 or cpu (default: "
        "h100, unless the config's device or this host's Trainium says otherwise). Without "
        "--device or --output, it is an error if the config's own layout cannot run",
        "NAME",
    ),
    "--gpus-per-host": _flag(
        "devices in each host (default: 8; 32 on trn1 and 64 on trn2)", "N", type=int
    ),
    "--vocab-size": _flag(
        "the vocabulary size (default: the tokenizer's, or else GPT-2's)", "N", type=int
    ),
    "--top": _flag("the number of layouts to list (default: 5)", "N", type=int, default=5),
    "--output": _flag("write the best layout to this YAML file", "FILE"),
    **WRITES,
}
VERIFY = {
    "--small": _switch(
        "use fewer and narrower layers, shorter samples, a smaller batch and fresh weights"
    ),
    "--fp32": _switch("run the layout in fp32 too, to tell a bug from rounding"),
    "--steps": _flag("the number of steps to compare (default: 3)", "N", type=int),
    "--tolerance": _flag(
        "the largest relative difference to accept (default: 1e-4 in fp32, 0.02 in fp16 or TF32, "
        "0.1 in bf16 and 0.3 in FP8; three times the 16-bit values with experts)",
        "X",
        type=float,
    ),
    "--conformance": _switch(
        "run the checks for plugins on built-in components too, or skip them", action=_EITHER
    ),
}
SWEEP = {
    "--over": _flag(
        "one axis of the grid. Keys after one --over change together; repeat the flag to get "
        "every combination",
        "KEY=A,B",
        nargs="+",
        action="append",
    ),
    "--list": _flag(
        "one more axis, from a file with a line of KEY=VALUE words for each point",
        "FILE",
        type=Path,
        dest="listed",
    ),
    "--search": _flag(
        "ranges, or choices as KEY=A,B, for Optuna to search at each point of the grid",
        "KEY=LOW..HIGH",
        nargs="+",
        action="extend",
    ),
    "--trials": _flag(
        "the points that a search tries (default: 20)", "N", type=_positive, default=20
    ),
    "--seeds": _flag("run each point with N seeds, and average them", "N", type=_positive),
    "--output": _flag(
        "the folder for the runs and results (default: sweep)", "DIR", type=Path, default="sweep"
    ),
    "--metric": _flag(
        "the key of metrics.jsonl to rank by (default: valid_loss)", "KEY", default="valid_loss"
    ),
    "--maximize": _switch("rank the highest value of the metric first"),
    "--predict": _flag(
        "predict the loss of a larger run with these keys, from a scaling law. The loss is that "
        "at the end of the learning rate decay",
        "KEY=VALUE",
        nargs="+",
        action="append",
    ),
    "--jobs": _flag("how many runs train at once (default: as many as fit)", "N", type=_positive),
    "--slurm": _flag(
        'submit the runs as a Slurm job array; pass flags to sbatch as in --slurm="--time=60"',
        "FLAGS",
        nargs="?",
        const="",
    ),
    "--stop-early": _switch(
        "stop runs that cannot catch up with the best (on by default)", action=_EITHER, default=True
    ),
    "--dry-run": _switch("check and list the runs without training them"),
    **WRITES,
}
COORD_CHECK = {
    "--widths": _flag(
        "the hidden sizes to compare (default: 64 128 256 512); give one to compare depths only",
        "N",
        type=int,
        nargs="+",
    ),
    "--depths": _flag(
        "the layer counts to compare (default: 1, 2, 4 and 8 times the fewest layers that include "
        "every kind of block); give one to compare widths only",
        "N",
        type=int,
        nargs="+",
    ),
    "--steps": _flag("the steps to train each model for (default: 3)", "N", type=int, default=3),
    "--tolerance": _flag(
        "the steepest log-log slope to accept (default: 0.25)", "X", type=float, default=0.25
    ),
    "--output": _flag(
        "the HTML page to write (default: %(default)s)", "FILE", default="coord_check.html"
    ),
    **WRITES,
}
TEXT = {
    "--step": _flag("the step, counted from 1", "N", type=int, required=True),
    "--world-size": _flag("the number of ranks on all hosts together", "N", type=int),
    "--json": _switch("print JSON, with token ids and labels", dest="as_json"),
}
