"""What a user would write in Python, with deepy and with its peers. command_speed.py runs these.

Usage: command_speed_jobs.py FUNCTION [ARGUMENT ...]. Each function imports only what it needs. The
peers get batches of 16 sorted by length, and the matmul libraries that deepy chooses.
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

BATCH = 16


def timed(call: Callable[[], Any], checksum: Callable[[Any], float] | None = None) -> None:
    """Record the CPU time of a call, and a number that shows whether both sides agree."""
    began = time.process_time()
    result = call()
    record = {"call": time.process_time() - began, "checksum": checksum and checksum(result)}
    Path("result.json").write_text(json.dumps(record))


def read(name: str) -> list[str]:
    lines = Path(name).read_text().splitlines()
    return [json.loads(line)["text"] for line in lines] if name.endswith(".jsonl") else lines


def characters(texts: list[str]) -> float:
    return sum(map(len, texts))


def api(method: str, model: str, file: str = "one.txt", options: Any = None) -> None:
    from megatron.api import load

    if method == "load":
        return timed(lambda: load(model).generate("The", maximum_tokens=1))
    call, texts, options = getattr(load(model), method), read(file), dict(options or {})
    if "prompt" in options:
        options["prompt"], texts = read(options["prompt"])[0], [f" {text}" for text in texts]
    checksums: dict[str, Any] = {
        "generate": None if options.get("temperature") else characters,
        "score": lambda scores: sum(each["log_probability"] for each in scores),
        "embed": lambda vectors: float(vectors[:, 0].abs().sum()),
        "classify": lambda found: sum(max(each["scores"].values()) for each in found),
    }
    if method == "chat":
        return timed(lambda: [call(text, **options) for text in texts], characters)
    return timed(lambda: call(texts, **options), checksums[method])


@cache
def import_torch() -> Any:
    """PyTorch, with fp32 matmuls on oneDNN and short attention on MKL wherever deepy's are."""
    import torch

    functional: Any = torch.nn.functional
    onednn: Any = torch.backends.mkldnn
    attend = functional.scaled_dot_product_attention

    def attend_on_fastest(query: Any, *others: Any, **options: Any) -> Any:
        onednn.enabled = query.shape[2] >= 384
        mixed = attend(query, *others, **options)
        onednn.enabled = True
        return mixed

    if json.loads(Path("../onednn").read_text()):
        torch.set_float32_matmul_precision("medium")
        functional.scaled_dot_product_attention = attend_on_fastest
    return torch


class Transformers:
    """The methods of `megatron.api.Model`, on `transformers`."""

    def __init__(self, name: str, head: str = "ForCausalLM") -> None:
        self.torch = import_torch()
        import transformers

        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
        kind = getattr(transformers, f"AutoModel{head}")
        self.model = kind.from_pretrained(name, dtype=self.torch.float32)

    def batches(self, texts: list[str], side: str = "right") -> Iterator[Any]:
        rows = sorted(self.tokenizer(texts).input_ids, key=len)
        for first in range(0, len(rows), BATCH):
            batch = {"input_ids": rows[first : first + BATCH]}
            yield self.tokenizer.pad(batch, padding_side=side, return_tensors="pt")

    def generate(self, texts: list[str], maximum_tokens: int, **sampling: Any) -> list[str]:
        options = {"do_sample": True, "top_k": 0, **sampling} if sampling else {}
        answers = []
        for batch in self.batches(texts, "left"):
            ids = self.model.generate(**batch, max_new_tokens=maximum_tokens, **options)
            new = ids[:, batch.input_ids.shape[1] :]
            answers += self.tokenizer.batch_decode(new, skip_special_tokens=True)
        return answers

    def chat(self, texts: list[str], maximum_tokens: int) -> list[str]:
        chats = [[{"role": "user", "content": text}] for text in texts]
        render = self.tokenizer.apply_chat_template
        prompts = render(chats, add_generation_prompt=True, tokenize=False)
        return [self.generate([prompt], maximum_tokens)[0] for prompt in prompts]

    def score(self, texts: list[str], prompt: str | None = None) -> list[float]:
        """The prompt's keys and values are computed once, and copied for each batch."""
        import copy

        torch, start, scores = self.torch, None, []
        if prompt:
            ids = self.tokenizer(read(prompt)[0], return_tensors="pt").input_ids
            start, texts = self.model(ids, logits_to_keep=1), [f" {text}" for text in texts]
        for batch in self.batches(texts):
            ids, past = batch.input_ids, start and copy.deepcopy(start.past_key_values)
            if past:
                past.batch_repeat_interleave(len(ids))
            logits = self.model(ids, past_key_values=past, use_cache=bool(past)).logits
            labels = ids.where(batch.attention_mask.bool(), -100)
            targets = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100).flatten()
            losses = torch.nn.functional.cross_entropy(
                logits.flatten(0, 1), targets, reduction="none"
            )
            first = start.logits[0, 0].log_softmax(0)[ids[:, 0]] if start else 0
            scores += (first - losses.view_as(ids).sum(1)).tolist()
        return scores

    def classify(self, texts: list[str]) -> list[float]:
        outputs = (self.model(**batch, use_cache=False) for batch in self.batches(texts))
        return [best for each in outputs for best in each.logits.softmax(1).amax(1).tolist()]

    def embed(self, texts: list[str]) -> Any:
        last = []
        for batch in self.batches(texts):  # no causal layer sees padding on the right
            states = self.model(batch.input_ids, use_cache=False).last_hidden_state
            last.append(states[range(len(states)), batch.attention_mask.sum(1) - 1])
        return self.torch.nn.functional.normalize(self.torch.cat(last))


def peer_api(method: str, model: str, file: str = "one.txt", options: Any = None) -> None:
    inference_mode = import_torch().inference_mode()
    if method == "load":
        from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: F401  (not timed)

        return timed(lambda: Transformers(model).generate(["The"], 1))
    head = {"embed": "", "classify": "ForSequenceClassification"}.get(method, "ForCausalLM")
    call, texts, options = getattr(Transformers(model, head), method), read(file), options or {}
    checksums: dict[str, Any] = {
        "generate": None if options.get("temperature") else characters,
        "chat": characters,
        "embed": lambda vectors: float(vectors[:, 0].abs().sum()),
    }
    return timed(lambda: inference_mode(call)(texts, **options), checksums.get(method, sum))


def peer_predict(model: str, file: str) -> None:
    with import_torch().inference_mode():
        vectors = Transformers(model, "").embed(read(file)).tolist()
    Path("out").write_text("".join(json.dumps({"embedding": each}) + "\n" for each in vectors))


def peer_eval(model: str, task: str) -> None:
    """`lm_eval --model hf`, without the seconds that the command takes to list its own tasks."""
    import_torch()
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    results = simple_evaluate(
        "hf",
        {"pretrained": model, "dtype": "float32"},
        tasks=[task],
        batch_size=BATCH,
        device="cpu",
        log_samples=False,
        task_manager=TaskManager(include_path="tasks", include_defaults=False),
    )
    print(results["results"])


def peer_train(name: str, steps: int, lora_rank: int = 0, examples: str | None = None) -> None:
    """`Trainer` on two samples a step: random tokens, or the labelled texts in `examples`."""
    torch = import_torch()
    from transformers import Trainer, TrainingArguments

    peer = Transformers(name, "ForSequenceClassification" if examples else "ForCausalLM")
    model, data = peer.model, torch.randint(40_000, (2 * steps, 128))
    data = [{"input_ids": row, "labels": row} for row in data]
    if examples:
        rows = peer.tokenizer(read(examples)).input_ids
        data = [{"input_ids": row, "labels": number % 3} for number, row in enumerate(rows)]
    if lora_rank:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=lora_rank, target_modules="all-linear"))
    arguments = TrainingArguments(
        "out", max_steps=steps, per_device_train_batch_size=2, save_strategy="no", use_cpu=True
    )
    tokenizer = peer.tokenizer if examples else None
    Trainer(model, arguments, train_dataset=data, processing_class=tokenizer).train()


def peer_export(model: str) -> None:
    peer = Transformers(model)
    peer.model.save_pretrained("out")
    peer.tokenizer.save_pretrained("out")


def peer_average(run: str) -> None:
    """The mean of a run's two checkpoints, file by file."""
    from safetensors.torch import load_file, save_file

    Path("out").mkdir()
    for path in Path(run).glob("global_step1/*.safetensors"):
        first, second = load_file(path), load_file(f"{run}/global_step2/{path.name}")
        save_file({name: (x + second[name]) / 2 for name, x in first.items()}, f"out/{path.name}")


def peer_tokenizer(file: str, size: int) -> None:
    from tokenizers import ByteLevelBPETokenizer

    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(read(file), size, min_frequency=0, show_progress=False)
    tokenizer.save("out")


if __name__ == "__main__":
    globals()[sys.argv[1]](*(json.loads(w) if w[0] in "{0123456789" else w for w in sys.argv[2:]))
