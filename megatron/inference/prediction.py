"""`predict.py`: a label, a score or an embedding for each text of a file."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import orjson
import torch
from torch import Tensor
from tqdm import tqdm

from megatron.config import Settings
from megatron.config.launch import RankInfo
from megatron.config.task import RewardObjective, TaskConfig
from megatron.engines import ShardedModel
from megatron.engines.outputs import sequence_outputs
from megatron.errors import UserError
from megatron.inference.language_model import LanguageModel, Leader, lead
from megatron.inference.loading import StoredModel, model_output
from megatron.inference.scoring import score_continuations
from megatron.model.head import SequenceHead
from megatron.preprocessing.files import list_inputs
from megatron.preprocessing.formats import format_of
from megatron.preprocessing.remote import Source, content_identity, on_disk
from megatron.storage.outputs import OutputFile
from megatron.tasks import Record, task_of
from megatron.tasks.preferences import PAIR_KEYS
from megatron.tasks.preferences.scoring import RewardEncoder
from megatron.tasks.reading import TextEncoder

Prediction = dict[str, Any]

DEFAULT_OUTPUT = "predictions.jsonl"
ROUND = 1024
"""The number of texts whose predictions are held at a time."""
NOT_FINITE = "the model's output is not finite. Under fp16, try precision: bf16 or fp32."
_OPENING = rb'\{"(log_probability|embedding|reward(_chosen)?|values?|labels?":.*?,"scores)":'


def predict(settings: Settings, overwrite: bool = False) -> None:
    stored = StoredModel.find(settings, any_task=True)
    files = []
    if RankInfo.from_environment().rank == 0:  # fails before the weights are read
        files.append(_files(stored, overwrite))
    lead(stored.load(), lambda leader: _write_predictions(leader, *files[0]))


def predictions_for(model: LanguageModel, sequences: Sequence[Sequence[int]]) -> list[Prediction]:
    """Return each sequence's prediction, empty if it is not finite. All ranks call this."""
    if model.config.task.objective.has_lm_head:
        return likelihoods(model, [(ids[:1], ids[1:]) for ids in sequences])
    outputs = sequence_outputs(model.model, sequences)
    predictions = task_of(model.config.task).predictions(outputs)
    are_finite = outputs.isfinite().all(1).tolist()
    return [each if ok else {} for each, ok in zip(predictions, are_finite, strict=True)]


def likelihoods(
    model: LanguageModel, pairs: Sequence[tuple[Sequence[int], Sequence[int]]]
) -> list[Prediction]:
    """Return the log-probability of each pair's second ids, given its first."""
    scores = score_continuations(model, pairs)
    return [
        {"log_probability": total, "tokens": len(ids)} if math.isfinite(total) else {}
        for (_, ids), (total, _) in zip(pairs, scores, strict=True)
    ]


def _files(stored: StoredModel, overwrite: bool) -> tuple[list[Source], OutputFile]:
    inference = stored.config.inference
    if inference.sample_input_file is None:
        raise UserError(
            "predict needs a file of records, such as JSON Lines: -i, or sample_input_file"
        )
    is_named = "sample_output_file" in inference.model_fields_set
    path = Path(inference.sample_output_file if is_named else DEFAULT_OUTPUT)
    form = format_of(path.name)
    if form and (form.compression or form.kind in ("zip", "tar", "parquet", "arrow")):
        raise UserError(f"sample_output_file: {path} would hold plain JSON Lines. Name it .jsonl.")
    named = [inference.sample_input_file]
    inputs = list_inputs(named).apart_from(path, "predict", named).of_examples()
    if pipe := next((each for each in inputs if not each.is_file()), None):
        raise UserError(f"sample_input_file: {pipe} cannot be read twice. Save it as a plain file.")
    output = model_output(stored, path, overwrite, "predict", list(map(content_identity, inputs)))
    output = replace(output, inputs=[*on_disk(inputs), *output.inputs], opening=_OPENING)
    output.check()
    return inputs, output


def _write_predictions(leader: Leader, inputs: Sequence[Source], output: OutputFile) -> None:
    model, started = leader.model, time.perf_counter()
    # A first reading finds a bad line before hours are spent on those above it.
    checker = encoder_for(model)
    total = sum(len(records) for records, _ in _rounds(inputs, checker))
    lines = tqdm(
        _lines(leader, inputs), total=total, unit=" texts", delay=2, leave=False, disable=None
    )
    output.write(lines)
    print(
        f"wrote {output.path}: {total:,} texts, {checker.cut:,} of them cut to seq_length "
        f"({model.config.seq_length:,}), in {time.perf_counter() - started:.1f} s"
    )


def encoder_for(model: LanguageModel) -> TextEncoder | RewardEncoder:
    """Return the encoder that tokenizes texts as the model's training did."""
    is_reward = isinstance(model.config.task.objective, RewardObjective)
    return (RewardEncoder if is_reward else TextEncoder)(model.tokenizer, model.config)


def _rounds(
    inputs: Sequence[Source], encoder: TextEncoder | RewardEncoder
) -> Iterator[tuple[list[Record], list[list[list[int]]]]]:
    for block in encoder.records(inputs):
        for first in range(0, len(block), ROUND):
            records = block[first : first + ROUND]
            yield records, encoder.sequences(records)


def _lines(leader: Leader, inputs: Sequence[Source]) -> Iterator[str]:
    for records, sequences in _rounds(inputs, encoder_for(leader.model)):
        predictions = iter(leader.on_all_ranks(predictions_for, list(chain(*sequences))))
        for record, own in zip(records, sequences, strict=True):
            found = list(islice(predictions, len(own)))
            if not all(found):
                raise UserError(f"{record.place}: {NOT_FINITE}")
            if len(found) > 1:
                pair = zip(PAIR_KEYS, found, strict=True)
                found = [{f"reward_{key}": each["reward"] for key, each in pair}]
            yield orjson.dumps(found[0]).decode()


def embeddings(model: ShardedModel, sequences: Sequence[Sequence[int]]) -> Tensor:
    """Embed with a model that is whole in this process, by swapping its head for the call."""
    layers: Any = next(module for module in model.module.modules() if hasattr(module, "head"))
    own = layers.head
    with torch.device("meta"):
        head = SequenceHead(
            model.config.model,
            task_of(TaskConfig.model_validate({"task": "embedding"})),
            own.parallel,
        )
    head.norm, layers.head = own.norm, head
    try:
        return sequence_outputs(model, sequences)
    finally:
        layers.head = own
