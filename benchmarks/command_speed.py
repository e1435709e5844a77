"""CPU time and peak memory of each command and API call, beside a peer, at two sizes.

Each cell is a fresh process on one thread, with its start-up. The large size is ten times the
small one. For an API call, the brackets hold the time of the call alone. A ratio above 1 means
that deepy is faster.
"""

import argparse
import json
import math
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from allocator import FASTEST

HERE = Path(__file__).resolve().parent
ENVIRONMENT = FASTEST | {
    **dict.fromkeys(["OMP_NUM_THREADS", "RAYON_NUM_THREADS"], "1"),
    **dict.fromkeys(["HF_HUB_DISABLE_TELEMETRY", "HF_DATASETS_OFFLINE"], "1"),
    **{"HF_UPDATE_DOWNLOAD_COUNTS": "0", "CUDA_VISIBLE_DEVICES": ""},
}
TOKENIZER = "--tokenizer-type HFTokenizer --vocab-file ../14M/tokenizer.json"
TRAINING = (
    "--set compile=false train_batch_size=2 train_micro_batch_size_per_gpu=2 seq_length=128 "
    "eval_iters=0 optimizer.type=AdamW optimizer.params.lr=1e-5 log_dir=out"
)
TOKENS = "train_data_paths=[shards/0]"
SHAPE = (
    "tokenizer_type=HFTokenizer vocab_file=../14M/tokenizer.json num_layers=2 hidden_size=64 "
    "num_attention_heads=4 max_position_embeddings=128"
)


class Row(NamedTuple):
    name: str
    size: str
    """The small size."""
    ours: str
    """A command line. `deepy` and `job` stand for deepy.py and command_speed_jobs.py."""
    peer: str = ""
    theirs: str = ""


class Cell(NamedTuple):
    seconds: float
    mib: float
    call: float | None = None
    checksum: float | None = None

    def __str__(self) -> str:
        call = "" if self.call is None else f" ({self.call:.2f})"
        return f"{self.seconds:.1f}{call} s, {self.mib:,.0f} MiB"


def api_rows(n: int) -> Iterator[Row]:
    def row(name: str, size: str, model: str, file: str = "one.txt", **options: Any) -> Row:
        words = shlex.join([name.split(",")[0], f"../{model}", file, json.dumps(options)])
        return Row(f"api {name}", size, f"job api {words}", "transformers", f"job peer_api {words}")

    sampling = {"temperature": 0.8, "top_p": 0.9}
    yield row("load", "14M parameters", "14M" if n == 1 else "135M")
    yield row("generate, batch", "4 prompts", "14M", "prompts.txt", maximum_tokens=32)
    yield row("generate, top-p", "4 prompts", "14M", "prompts.txt", maximum_tokens=16, **sampling)
    yield row("generate, long prompts", "80 words", "14M", "long_prompts.txt", maximum_tokens=32)
    yield row("generate, long output", "50 tokens", "14M", maximum_tokens=50 * n)
    yield row("generate, window", "80 words", "windowed", "long_prompts.txt", maximum_tokens=64)
    yield row("chat", "15 words", "135M", "questions.txt", maximum_tokens=16)
    yield row("score, texts", "20 texts", "14M", "scored.jsonl")
    yield row("score, one prompt", "8 endings", "14M", "endings.txt", prompt="passage.txt")
    yield row("embed", "100 texts", "14M", "texts.jsonl")
    yield row("classify", "100 texts", "classifier", "texts.jsonl")


def rows_with_peers(n: int) -> Iterator[Row]:
    small, sized = "../14M", "../14M" if n == 1 else "../135M"
    ours = f"deepy generate -i prompts.txt -o out --set load={small} maximum_tokens=10"
    theirs = f"""job peer_api generate {small} prompts.txt '{{"maximum_tokens": 10}}'"""
    yield Row("generate", "4 prompts", ours, "transformers", theirs)
    ours = f"deepy predict -i texts.jsonl -o out --set load={small} task=embedding"
    yield Row("predict", "100 texts", ours, "transformers", f"job peer_predict {small} texts.jsonl")
    for task in ("endings", "few_shot", "free_form"):
        ours = f"deepy eval --eval_tasks {task} --set load={small} eval_task_dir=tasks"
        yield Row(f"eval, {task}", "10 questions", ours, "lm-eval", f"job peer_eval {small} {task}")
    tune = f"deepy train {TRAINING} finetune=true"
    ours = f"{tune} load={sized} {TOKENS} train_iters=1"
    yield Row("train, one step", "14M parameters", ours, "Trainer", f"job peer_train {sized} 1")
    ours = f"{tune} load={small} {TOKENS} train_iters=1 --set compile=null compile_cache=out/cache"
    yield Row("train, default compile", "any", ours, "Trainer", f"job peer_train {small} 1")
    ours = f"{tune} load={small} {TOKENS} train_iters={3 * n} lora_rank=16"
    yield Row("train, LoRA", "3 steps", ours, "peft", f"job peer_train {small} {3 * n} 16")
    examples = "task=classification train_data_paths=[corpus.jsonl]"
    ours = f"{tune} load=../classifier {examples} train_iters=1"
    theirs = "job peer_train ../classifier 1 0 corpus.jsonl"
    yield Row("train, classifier", "10,000 examples", ours, "Trainer", theirs)
    ours = "deepy export --input_dir run --output_dir out"
    yield Row("export", "14M parameters", ours, "transformers", f"job peer_export {sized}")
    ours = "deepy checkpoints average run --output out"
    yield Row("checkpoints average", "14M parameters", ours, "safetensors", "job peer_average run")
    ours = "deepy train-tokenizer --input corpus.jsonl --vocab-size 8000 --output out"
    theirs = "job peer_tokenizer corpus.jsonl 8000"
    yield Row("train-tokenizer", "10,000 texts", ours, "tokenizers", theirs)
    ours = "deepy merge-data --input shards --output-prefix out/all"
    yield Row("merge-data", "20M tokens", ours, "cat", "sh -c 'cat shards/*.bin shards/*.idx >out'")


def rows_without_peers(n: int) -> Iterator[Row]:
    def row(size: str, command: str, name: str = "") -> Row:
        return Row(name or command.split()[0], size, f"deepy {command}")

    config, output = f"{TRAINING} {SHAPE} {TOKENS} train_iters={1000 * n}", "--output-prefix out/a"
    for action in ("list", "verify"):
        yield row("14M parameters", f"checkpoints {action} run", f"checkpoints {action}")
    yield row("20M tokens", "inspect-data shards")
    yield row("20M tokens", "verify-data shards")
    chats = f"--input chats.jsonl {output} --workers 1 --tokenizer-path ../135M"
    yield row("1,000 chats", f"preprocess-chat {chats}")
    marked = f"--input corpus.jsonl {output} --workers 1 {TOKENIZER} --mask-before-token 15"
    yield row("10,000 texts", f"preprocess-masked {marked}")
    tokenizer = "-t HFTokenizer -v ../14M/tokenizer.json"
    yield row("10,000 texts", f"prepare-data ./data_set -d out --workers 1 {tokenizer}")
    yield row("10,000 steps", "report logs -o out")
    cluster = f"--device h100 --world-size {64 * n}"
    yield row("64 GPUs", f"init --data shards/0 {TOKENIZER} --size 7B {cluster} --overwrite")
    yield row("64 GPUs", f"plan llama-7B {cluster} --vocab-size 32000")
    yield row("any", "configs")
    yield row("1,000 steps", f"text --step {1000 * n} {config}")
    yield row("2 steps", f"bench {config} bench_warmup_steps=1 bench_steps={2 * n}")
    yield row("1 step", f"verify --steps {n} {config} model_parallel_size=2")
    yield row(
        "1 step",
        f"coord-check --widths 64 128 --depths 2 4 --steps {n} {config} "
        "use_mup=true mup_base_hidden_size=64 mup_base_num_layers=2 --output out",
    )
    seeds = ",".join(map(str, range(1, n + 1)))
    short = f"{config} --set train_iters=2 log_interval=1"
    yield row("1 run", f"sweep --over seed={seeds} --metric loss --output out {short}")
    yield row("any", "doctor")


def rows(scale: int) -> list[Row]:
    return [*api_rows(scale), *rows_with_peers(scale), *rows_without_peers(scale)]


def measure(line: str, folder: Path, checkout: Path) -> Cell:
    """Run a command line in `folder`, and remove what it wrote to `out`."""
    name, *words = shlex.split(line)
    scripts = {"deepy": checkout / "deepy.py", "job": HERE / "command_speed_jobs.py"}
    program = [sys.executable, str(scripts[name])] if name in scripts else [name]
    environment = ENVIRONMENT | os.environ | {"PYTHONPATH": str(checkout)}
    result, log, out = (folder / name for name in ("result.json", "output.log", "out"))
    result.unlink(missing_ok=True)
    with log.open("wb") as file:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        child = subprocess.Popen([*program, *words], cwd=folder, env=environment, **streams)
    _, child.returncode, usage = os.wait4(child.pid, 0)
    shutil.rmtree(out) if out.is_dir() else out.unlink(missing_ok=True)
    if child.returncode:
        sys.exit(f"error: {line} failed:\n{log.read_text()[-3000:]}")
    recorded = json.loads(result.read_text()) if result.exists() else {}
    return Cell(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, **recorded)


def write_inputs(root: Path) -> None:
    """They are written by other processes, since a child's peak memory starts at its parent's."""
    root.mkdir(parents=True, exist_ok=True)
    measure(shlex.join([sys.executable, str(HERE / "command_speed_inputs.py")]), root, HERE.parent)
    for scale, model in [(1, "14M"), (10, "135M")]:
        keys = f"load=../{model} finetune=true train_iters=2 seq_length=8 {TOKENS}"
        saving = "save=run checkpoint_factor=1 no_save_optim=true"
        measure(f"deepy train {TRAINING} --set {keys} {saving}", root / str(scale), HERE.parent)


def cells(row: Row, folder: Path, arguments: argparse.Namespace) -> list[str]:
    def fastest(line: str) -> Cell:
        return min(measure(line, folder, arguments.checkout) for _ in range(arguments.repeats))

    ours = fastest(row.ours)
    if not row.theirs or arguments.no_peers:
        return [str(ours), "", ""]
    theirs = fastest(row.theirs)
    if ours.checksum and not math.isclose(ours.checksum, theirs.checksum or 0, rel_tol=1e-3):
        sys.exit(f"error: {row.name}: the results differ, {ours.checksum} and {theirs.checksum}")
    ratio = f"{theirs.seconds / ours.seconds:.2f}"
    if ours.call and theirs.call:
        ratio += f" ({theirs.call / ours.call:.2f})"
    return [str(ours), str(theirs if ours.call else theirs._replace(call=None)), ratio]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("only", nargs="*", default=[""], metavar="ROW", help="the starts of the rows' names")
    add("--sizes", type=int, nargs="+", choices=[1, 10], default=[1, 10])
    add("--repeats", type=int, default=1, help="report the fastest of this many runs")
    add("--no-peers", action="store_true", help="time deepy alone")
    add("--checkout", type=Path, default=HERE.parent, help="time this copy of deepy")
    add("--inputs", type=Path, help="keep the inputs (3 GB) in this folder, for the next run")
    arguments = parser.parse_args()
    arguments.checkout = arguments.checkout.resolve()
    with TemporaryDirectory() as scratch:
        root = arguments.inputs or Path(scratch)
        if not (root / "10/run").exists():
            write_inputs(root)
        print(f"| Row | Size | deepy | Peer | Peer's cost | Ratio |\n{'|---' * 6}|", flush=True)
        for both in zip(*map(rows, arguments.sizes), strict=True):
            for scale, row in zip(arguments.sizes, both, strict=True):
                is_repeat = row.size == "any" and scale > arguments.sizes[0]
                if row.name.startswith(tuple(arguments.only)) and not is_repeat:
                    ours, theirs, ratio = cells(row, root / str(scale), arguments)
                    size = row.size if scale == 1 else f"{scale} x"
                    line = [row.name, size, ours, row.peer, theirs, ratio]
                    print(f"| {' | '.join(line)} |", flush=True)


if __name__ == "__main__":
    main()
