"""`generate.py`: prompts in, GPT-NeoX's sample records out."""

import json
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron.config import Settings
from megatron.errors import UserError
from megatron.inference.decoding import Continuation, Prompt, Sampling, continue_prompts
from megatron.inference.language_model import LanguageModel, Leader, lead
from megatron.inference.loading import StoredModel, model_output
from megatron.storage.outputs import OutputFile

Sample = dict[str, Any]


def prepare_generation(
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
    _samples_file(stored, texts, overwrite).check()
    return stored, texts


def generate(settings: Settings, overwrite: bool = False) -> None:
    stored, texts = prepare_generation(settings, overwrite)
    model = stored.load()
    if texts is None:
        lead(model, _run_interactive)
    else:
        _write_samples(model, texts, _samples_file(stored, texts, overwrite))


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
    fitting = [prompt for prompt in prompts if prompt.max_new_tokens > 0]
    results = iter(continue_prompts(model, fitting, sampling, inference.return_logits))
    return [
        _record(model, text, prompt, next(results) if prompt.max_new_tokens > 0 else Continuation())
        for text, prompt in zip(texts, prompts, strict=True)
    ]


def _record(model: LanguageModel, text: str, prompt: Prompt, result: Continuation) -> Sample:
    inference, limit = model.config.inference, model.config.seq_length
    # An answer, or a new document, is a text of its own and starts without a space.
    added = model.tokenizer.detokenize_after(prompt.tokens if text else [], result.tokens)
    message = None
    if prompt.max_new_tokens <= 0:
        message = (
            f"the prompt has {len(prompt.tokens)} tokens, which leaves no room within seq_length "
            f"({limit}). Shorten it."
        )
    elif not result.stopped and prompt.max_new_tokens < inference.maximum_tokens:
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


def _samples_file(stored: StoredModel, prompts: Sequence[str], overwrite: bool) -> OutputFile:
    def without_times(path: Path) -> list[Sample]:
        with path.open("rb") as file:
            return [json.loads(line) | {"duration_seconds": None} for line in file]

    path = Path(stored.config.inference.sample_output_file)
    output = model_output(stored, path, overwrite, "generate", prompts)
    return replace(output, opening=rb'\{"context": ', essence=without_times)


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


def read_prompts(name: str | None, prompt_end: str) -> list[str]:
    if name is None:
        raise UserError("text_gen_type: input-file needs sample_input_file, or the flag -i")
    try:
        prompts = _split(Path(name).read_text("utf-8-sig"), prompt_end)
    except OSError as error:
        raise UserError(f"sample_input_file: cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise UserError(
            f"sample_input_file: byte {error.start} of {name} is not UTF-8. Save the file as UTF-8."
        ) from None
    if not prompts:
        raise UserError(f"sample_input_file: {name} holds no prompt. Write one on each line.")
    return prompts


def ask_for_prompts(prompt_end: str) -> Iterator[str]:
    """Yield the prompts that the user types, until the input ends."""
    while True:
        print("Context prompt >>> ", end="", flush=True)
        typed = ""
        while prompt_end not in typed and (line := sys.stdin.buffer.readline()):
            typed += line.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
        if not typed:
            break
        yield from _split(typed, prompt_end)
    print(flush=True)


def _split(text: str, prompt_end: str) -> list[str]:
    return [prompt for piece in text.split(prompt_end) if (prompt := piece.strip())]
