"""Time generation against `transformers`' `generate`, on the same model in the same run."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from allocator import use_fastest_allocator
from transformers import AutoModelForCausalLM

from megatron.config import Settings
from megatron.inference.decoding import Prompt, Sampling, continue_prompts
from megatron.inference.language_model import LanguageModel
from megatron.inference.loading import StoredModel
from megatron.mpu.startup import leave_job

CASES = {
    "greedy": Sampling(),
    "temperature": Sampling(temperature=0.8),
    "top-k": Sampling(temperature=0.8, top_k=50),
    "top-p": Sampling(temperature=0.8, top_p=0.9),
}


def ours(model: LanguageModel, tokens: torch.Tensor, count: int, sampling: Sampling) -> int:
    """Returns the steps taken, as `theirs` does."""
    prompts = [Prompt(row, count, number) for number, row in enumerate(tokens.tolist())]
    results = continue_prompts(model, prompts, sampling)
    return max(len(result.tokens) + result.stopped for result in results)


def theirs(model: Any, tokens: torch.Tensor, count: int, sampling: Sampling) -> int:
    options: dict[str, Any] = {"do_sample": False}
    if sampling.temperature:
        options = vars(sampling) | {"do_sample": True, "top_p": sampling.top_p or 1.0}
    mask = torch.ones_like(tokens)
    output = model.generate(
        tokens, attention_mask=mask, max_new_tokens=count, pad_token_id=0, **options
    )
    return int(output[0, tokens.shape[1] :].cpu().numel())


def steps_per_second(run: Callable[[], int], clock: Callable[[], float]) -> float:
    started = clock()
    return run() / (clock() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-14m", help="a Hugging Face name")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--prompt-tokens", type=int, default=64)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter

    values = {
        "load": args.model,
        "precision": args.precision,
        "inference_batch_size": max(args.batch_sizes),
    }
    model = StoredModel.find(Settings().updated(values, "the benchmark")).load()
    reference = AutoModelForCausalLM.from_pretrained(args.model, dtype=model.model.dtype)
    reference.to(model.device)
    text = torch.tensor(model.tokenizer.tokenize("".join(topics.values())), device=model.device)

    print("| sampling | batch | deepy tokens/s | transformers tokens/s | ratio |")
    print("|---|---|---|---|---|")
    for name in args.cases:
        for size in args.batch_sizes:
            job = text[: size * args.prompt_tokens].view(size, -1), args.new_tokens, CASES[name]
            runs = partial(ours, model, *job), partial(theirs, reference, *job)
            # They take turns, so that other load on the machine slows both alike.
            rates = [[steps_per_second(run, clock) for run in runs] for _ in range(args.repeats)]
            own, other = (size * max(column) for column in zip(*rates, strict=True))
            print(f"| {name} | {size} | {own:,.0f} | {other:,.0f} | {own / other:.2f} |")
    leave_job()


if __name__ == "__main__":
    use_fastest_allocator()
    main()
