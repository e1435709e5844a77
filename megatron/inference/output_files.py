"""The files that generation, prediction and evaluation write."""

import itertools
import os
import time
from pathlib import Path

from megatron.checkpoint.receipt_inputs import checkpoint_inputs, weights_fingerprint
from megatron.config.parsing.inputs import config_inputs
from megatron.inference.loading import StoredModel
from megatron.storage.outputs import OutputFile, digest

_KEYS_THAT_KEEP_THE_RESULT = {
    *("sample_input_file", "sample_output_file"),
    *("recompute", "inference_batch_size", "inference_memory_gib"),
}


def model_output(
    stored: StoredModel, path: Path, overwrite: bool, command: str, given: object
) -> OutputFile:
    """The file of a model's results for `given`, which are prompts or the inputs' checksums."""
    config = stored.config
    settings = config.inference.model_dump(exclude=_KEYS_THAT_KEEP_THE_RESULT)
    resolved = config.resolved()
    settings |= {key: resolved.get(key) for key in ("seed", "seq_length", "task", "text_key")}
    work = digest(command, weights_fingerprint(stored.checkpoint), settings, given)
    inputs = [*config_inputs(config.settings), *checkpoint_inputs(stored.checkpoint)]
    return OutputFile(path, "sample_output_file", overwrite, inputs, command, work)


def results_file(stored: StoredModel, overwrite: bool = False) -> OutputFile:
    """The results file, named after the time, and numbered if that name is taken."""
    prefix = os.path.expanduser(stored.config.inference.eval_results_prefix)  # noqa: PTH111
    stem = f"{prefix and prefix + '_'}eval_results_{time.strftime('%m-%d-%Y-%H-%M-%S')}"
    names = itertools.chain([f"{stem}.json"], (f"{stem}_{n}.json" for n in itertools.count(2)))
    name = next(name for name in names if overwrite or not os.path.lexists(name))
    return OutputFile(Path(name), "eval_results_prefix", overwrite)
