"""`generate.py`: prompts in, GPT-NeoX's sample records out."""

import json
import time
from collections.abc import Sequence
from typing import Any

from megatron.config import Settings
from megatron.inference.decoding import Continuation, Prompt, continue_prompts
from megatron.inference.language_model import LanguageModel
from megatron.inference.leader import Leader, lead
from megatron.inference.loading import StoredModel
from megatron.inference.output_files import samples_file
from megatron.inference.prompts import ask_for_prompts, read_prompts
from megatron.inference.sampling import Sampling
from megatron.storage.outputs import OutputFile

Sample = dict[str, Any]


def plan_generation(
    settings: Settings, overwrite: bool = False
) -> tuple[StoredModel, list[str] | None]:
    """The model and the prompts, which are None where the user is to type them."""
    stored = StoredModel.find(settings)
    inference = stored.config.inference
    if inference.prompt_source == "interactive":
        return stored, None
    if inference.prompt_source == "unconditional":
        texts = [""] * inference.num_samples
    else:
        texts = read_prompts(inference.sample_input_file, inference.prompt_end)
    samples_file(stored, texts, overwrite).check()
    return stored, texts


def generate(settings: Settings, overwrite: bool = False) -> None:
    stored, texts = plan_generation(settings, overwrite)
    model = stored.load()
    if texts is None:
        lead(model, _run_interactive)
    else:
        _write_samples(model, texts, samples_file(stored, texts, overwrite))


def generate_samples(
    model: LanguageModel, texts: Sequence[str], first_number: int = 0
) -> list[Sample]:
    """A record for each text, in order. An empty text starts a new document."""
    tokenizer = model.tokenizer
    rows = [tokenizer.tokenize_prompt(text) or [tokenizer.eod] for text in texts]
    return samples_after(model, texts, rows, first_number)


def samples_after(
    model: LanguageModel, texts: Sequence[str], rows: Sequence[Sequence[int]], first_number: int = 0
) -> list[Sample]:
    """`generate_samples` for texts that are already tokenized, as `rows`."""
    inference, limit = model.config.inference, model.config.seq_length
    prompts = [
        Prompt(tokens, min(inference.maximum_tokens, limit - len(tokens)), number)
        for number, tokens in enumerate(rows, first_number)
    ]
    sampling = Sampling(inference.temperature, inference.top_k, inference.top_p)
    with_room = [prompt for prompt in prompts if prompt.room > 0]
    results = iter(continue_prompts(model, with_room, sampling, inference.return_logits))
    return [
        _record(model, text, prompt, next(results) if prompt.room > 0 else Continuation())
        for text, prompt in zip(texts, prompts, strict=True)
    ]


def _record(model: LanguageModel, text: str, prompt: Prompt, result: Continuation) -> Sample:
    inference, limit = model.config.inference, model.config.seq_length
    # An answer, or a new document, is a text of its own and starts without a space.
    added = model.tokenizer.detokenize_after(prompt.tokens if text else [], result.tokens)
    message = None
    if prompt.room <= 0:
        message = (
            f"the prompt has {len(prompt.tokens)} tokens, which leaves no room within seq_length "
            f"({limit}). Shorten it."
        )
    elif not result.stopped and prompt.room < inference.maximum_tokens:
        message = f"the text was cut at seq_length ({limit}), short of maximum_tokens"
    return {
        "context": text,
        "text": added or None,
        "length": len(result.tokens),
        "finished": result.stopped,
        "message": message,
        "duration_seconds": result.seconds,
        **({"logits": result.logits} if inference.return_logits else {}),
    }


def _write_samples(model: LanguageModel, texts: list[str], output: OutputFile) -> None:
    started = time.perf_counter()
    samples = generate_samples(model, texts)
    rate = sum(sample["length"] for sample in samples) / (time.perf_counter() - started)
    if model.mesh.world.rank > 0:
        return
    output.write(map(json.dumps, samples))
    for number, sample in enumerate(samples, 1):
        _show(f"--- sample {number} of {len(samples)} ---\n{sample['context']}", sample)
    print(f"wrote {output.path} ({rate:,.0f} tokens/s)")


def _run_interactive(leader: Leader) -> None:
    for number, text in enumerate(ask_for_prompts(leader.model.config.inference.prompt_end)):
        (sample,) = leader.on_all_ranks(generate_samples, [text], number)
        _show("Generated Text: ", sample)


def _show(heading: str, sample: Sample) -> None:
    print(heading + (sample["text"] or ""), flush=True)
    if sample["message"]:
        print(f"warning: {sample['message']}", flush=True)
