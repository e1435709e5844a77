"""Writes the models and the input files of command_speed.py into the current folder."""

import ast
import json
import random
import re
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from commands import write_log
from huggingface_hub import snapshot_download

from megatron.backends.cpu import use_onednn_for_fp32
from megatron.data.files.token_file import writing_token_file

MODELS = {"14M": "EleutherAI/pythia-14m", "135M": "HuggingFaceTB/SmolLM2-135M-Instruct"}
VOCABULARY = 49_000
ONE_OF_FOUR: dict[str, Any] = {
    "output_type": "multiple_choice",
    "doc_to_target": "label",
    "metric_list": [{"metric": "acc"}],
}
TASKS: dict[str, dict[str, Any]] = {
    "endings": ONE_OF_FOUR | {"doc_to_choice": "endings"},
    "few_shot": ONE_OF_FOUR | {"doc_to_choice": "answers", "num_fewshot": 5},
    "free_form": {
        "output_type": "generate_until",
        "doc_to_target": "{{answers[0]}}",
        "generation_kwargs": {"until": [".", "\n"], "max_gen_toks": 64, "do_sample": False},
        "metric_list": [{"metric": "chrf"}],
    },
}


class Prose:
    """Passages from the docstrings of Python's standard library."""

    def __init__(self) -> None:
        self._draw, self._words = random.Random(0), []
        for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
            for node in ast.parse(path.read_bytes()).body:
                with suppress(TypeError):  # this kind of node has no docstring
                    text = ast.get_docstring(node) or ""  # type: ignore[arg-type]
                    self._words += re.findall(r"\b[A-Za-z]{1,15}\b[.,]?", text)

    def __call__(self, words: int) -> str:
        """A passage of a half to one and a half times that many words."""
        count = self._draw.randint(words // 2 + 1, 3 * words // 2)
        start = self._draw.randrange(len(self._words) - count)
        return " ".join(self._words[start : start + count])


def write_records(path: Path, records: Iterable[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_models() -> None:
    for name, source in MODELS.items():
        files = ["*.json", "*.txt", "model.safetensors"]
        Path(name).symlink_to(snapshot_download(source, allow_patterns=files))
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained("14M")
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "sliding_window": 128}
    window = transformers.MistralConfig(
        **shape, **heads, vocab_size=50_304, max_position_embeddings=8192, eos_token_id=0
    )
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(
        "14M", num_labels=3, pad_token_id=0, dtype=torch.float32
    )
    windowed = transformers.MistralForCausalLM(window)
    for name, model in [("windowed", windowed), ("classifier", classifier)]:
        model.save_pretrained(name)
        tokenizer.save_pretrained(name)


def write_files(folder: Path, scale: int, prose: Prose) -> None:
    (folder / "tasks").mkdir(parents=True)
    for name, count, words in [
        ("prompts", 4 * scale, 30),
        ("long_prompts", 4, 80 * scale),
        ("questions", 2, 15 * scale),
        ("endings", 8 * scale, 5),
        ("passage", 1, 200),
        ("one", 1, 8),
    ]:
        (folder / f"{name}.txt").write_text("".join(prose(words) + "\n" for _ in range(count)))
    for name, count in [("scored", 20), ("texts", 100), ("corpus", 10_000)]:
        texts = ({"text": prose(40), "label": n % 3} for n in range(count * scale))
        write_records(folder / f"{name}.jsonl", texts)
    turns = ("user", "assistant")
    chats = ([{"role": r, "content": prose(40)} for r in turns] for _ in range(1000 * scale))
    write_records(folder / "chats.jsonl", ({"conversation": each} for each in chats))
    (folder / "data_set").mkdir()
    (folder / "data_set/train.jsonl").hardlink_to(folder / "corpus.jsonl")
    write_tasks(folder / "tasks", 10 * scale, prose)
    (folder / "logs").mkdir()
    write_log(folder / "logs/metrics.jsonl", 10_000 * scale)
    draw = np.random.default_rng(0)
    for number in range(4):
        with writing_token_file(folder / f"shards/{number}", VOCABULARY) as writer:
            lengths = draw.integers(1, 1000, 10_000 * scale)
            writer.append(draw.integers(VOCABULARY, size=lengths.sum(), dtype=np.uint16), lengths)


def write_tasks(folder: Path, questions: int, prose: Prose) -> None:
    """Tasks with the lengths of HellaSwag, of ARC with five examples, and of a free answer."""
    rows = (
        {
            "text": prose(30),
            "endings": [prose(20) for _ in range(4)],
            "answers": [prose(4) for _ in range(4)],
            "label": number % 4,
        }
        for number in range(questions)
    )
    write_records(folder / "rows.jsonl", rows)
    files = {"data_files": {"test": "tasks/rows.jsonl"}, "cache_dir": "cache"}
    shared = {"dataset_path": "json", "dataset_kwargs": files, "doc_to_text": "text"}
    shared |= {"test_split": "test", "fewshot_split": "test"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | shared | task))


if __name__ == "__main__":
    write_models()
    text = Prose()
    for size in (1, 10):
        write_files(Path(str(size)), size, text)
    Path("onednn").write_text(json.dumps(use_onednn_for_fp32()))
