"""Time the training of a classifier against `transformers`' `Trainer` with padded batches.

Both start from the same weights, and take batches of one size from the same file, in fp32 with
AdamW and clipping. Each runs in a process of its own, with its default settings and the
fastest allocator. deepy compiles, as it would in a longer run.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from allocator import use_fastest_allocator

ROOT = Path(__file__).parents[1]
RATE = 1e-4
SAMPLERS = {"trainer": "random", "trainer-grouped": "group_by_length"}


def deepy_seconds(job: argparse.Namespace, folder: Path) -> list[float]:
    config = {
        "task": "classification",
        "load": job.model,
        "finetune": True,
        "num_gpus": 1,
        "compile": True,  # the default, except for a run as short as this one
        "train_data_paths": [job.data],
        "seq_length": job.seq_length,
        "train_batch_size": job.batch_size,
        "train_iters": job.warmup_steps + job.steps,
        "optimizer": {"type": "AdamW", "params": {"lr": RATE}},
        "gradient_clipping": 1.0,
        "log_interval": 1,
        "log_dir": str(folder),
    }
    (folder / "config.yml").write_text(json.dumps(config))
    _run(ROOT / "deepy.py", "train.py", folder / "config.yml")
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line["step_seconds"] for line in lines if "step_seconds" in line]


def trainer_seconds(job: argparse.Namespace, folder: Path) -> list[float]:
    """Each batch is padded to its own longest example."""
    import torch
    import transformers

    from megatron.backends.cpu import use_onednn_for_fp32

    use_onednn_for_fp32()
    rows = list(map(json.loads, Path(job.data).read_text().splitlines()))
    names = sorted({row["label"] for row in rows})
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    tokenizer.pad_token = tokenizer.eos_token
    examples = [
        tokenizer(row["text"], truncation=True, max_length=job.seq_length)
        | {"label": names.index(row["label"])}
        for row in rows
    ]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        job.model, num_labels=len(names), pad_token_id=tokenizer.pad_token_id, dtype=torch.float32
    )
    times: list[float] = []

    def note_time(*_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter())

    clock = transformers.TrainerCallback()
    clock.on_train_begin = clock.on_step_end = note_time
    arguments = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=job.batch_size,
        max_steps=job.warmup_steps + job.steps,
        learning_rate=RATE,
        dataloader_drop_last=True,
        train_sampling_strategy=SAMPLERS[job.peer],
        save_strategy="no",
        report_to="none",
    )
    collator = transformers.DataCollatorWithPadding(tokenizer)
    transformers.Trainer(model, arguments, collator, examples, callbacks=[clock]).train()
    return [end - start for start, end in itertools.pairwise(times)]


def _run(*command: Any) -> str:
    result = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="JSON Lines, as tools/datasets/label_docstrings.py writes")
    parser.add_argument("--model", default="EleutherAI/pythia-14m", help="a Hugging Face name")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--seq-length", type=int, default=256)
    parser.add_argument("--warmup-steps", type=int, default=2)
    parser.add_argument("--steps", type=int, default=45, help="45 are an epoch of the docstrings")
    parser.add_argument("--peers", nargs="+", choices=SAMPLERS, default=list(SAMPLERS))
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    job = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if job.peer:
            print(json.dumps(trainer_seconds(job, Path(folder))))
            return
        seconds = {"deepy": deepy_seconds(job, Path(folder))}
    for peer in job.peers:
        seconds[peer] = json.loads(_run(__file__, *sys.argv[1:], "--peer", peer).splitlines()[-1])
    timed = {name: sum(steps[job.warmup_steps :]) for name, steps in seconds.items()}
    print(f"{'':16}{'examples/s':>12}{'deepy is':>10}{'first step':>12}")
    for name, total in timed.items():
        rate = job.steps * job.batch_size / total
        print(f"{name:16}{rate:12.1f}{total / timed['deepy']:9.2f}x{seconds[name][0]:10.1f} s")


if __name__ == "__main__":
    use_fastest_allocator()
    main()
