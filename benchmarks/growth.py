"""CPU time and peak memory of the commands on one thread, at a size and at ten times that.

Each runs in a fork of this process, which has imported PyTorch and deepy. Only `start-up` pays for
that again.
"""

import argparse
import importlib
import json
import os
import random
import subprocess
import sys
import sysconfig
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from megatron.config.parsing.command_line import parse_settings
from megatron.diagnostics.benchmark import benchmark
from megatron.launch import cli
from megatron.launch.commands import COMMANDS
from megatron.launch.rank import as_rank

TRAIN = Path(__file__).resolve().parents[1] / "train.py"
IMPORTED = ("torch._dynamo", "megatron.training.loop", "megatron.commands.scripts")
TOKENIZER = "--tokenizer-type HFTokenizer --vocab-file ../tokenizer.json"
BASE = (
    "--set device=cpu compile=false tokenizer_type=HFTokenizer vocab_file=../tokenizer.json "
    "num_layers=2 hidden_size=240 num_attention_heads=6 max_position_embeddings=4096 "
    "seq_length=200 train_batch_size=1 train_iters=2 eval_iters=0 optimizer.type=AdamW "
    "optimizer.params.lr=1e-3"
)
LLAMA = (
    "pos_emb=rotary norm=rmsnorm activation=swiglu mlp_width=640 num_kv_heads=2 "
    "use_bias_in_attn_linear=false use_bias_in_mlp=false"
)
EXPERTS = "moe_gated_experts=true moe_router_type=topk moe_normalize_top_k=true moe_num_experts"
FAMILIES = {
    "neox": "pos_emb=rotary rotary_pct=0.25 gpt_j_residual=true no_weight_tying=true",
    "gpt2": "hidden_dropout=0.1 attention_dropout=0.1",
    "llama": LLAMA,
    "mistral": f"{LLAMA} sliding_window_width=150",
    "qwen2": f"{LLAMA} use_bias_in_qkv=true",
    "qwen3": f"{LLAMA} use_qk_head_norm=true",
    "mixtral": f"{LLAMA} {EXPERTS}=8 moe_top_k=2 moe_expert_width=320",
    "qwen3_moe": f"{LLAMA} use_qk_head_norm=true {EXPERTS}=64 moe_top_k=8 moe_expert_width=80",
    "alibi": "pos_emb=alibi",
    "rpe": "pos_emb=rpe",
}
QUIZ = """
task: quiz
dataset_path: json
dataset_kwargs: {data_files: {test: quiz.jsonl}, cache_dir: cache}
test_split: test
output_type: multiple_choice
doc_to_text: text
doc_to_choice: ["yes", "no", "not at all"]
doc_to_target: label
metric_list: [{metric: acc, aggregation: mean, higher_is_better: true}]
"""


class Case(NamedTuple):
    name: str
    size: str
    """What is multiplied by ten."""
    work: Callable[[], object]
    needs: str = ""
    """The name of an earlier case, whose files it reads."""


_began = 0.0


def cpu_seconds() -> float:
    return time.process_time() + sum(os.times()[2:4])


def start_clock() -> None:
    global _began
    _began = cpu_seconds()


def deepy(command: str) -> None:
    name, *words = command.split()
    if name in COMMANDS and COMMANDS[name].on_ranks:
        COMMANDS[name].main(words)
    else:
        cli.main([name, *words])


def one_step(keys: str) -> None:
    settings = parse_settings(f"{BASE} {keys} bench_warmup_steps=1 bench_steps=1".split())
    with as_rank():
        benchmark(settings, after_warmup=start_clock)


def texts() -> Iterator[str]:
    """Runs of 3 to 80 words of Python's standard library."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    words = [word for path in sources for word in path.read_text("utf-8", "replace").split()]
    draw = random.Random(0)
    while True:
        start = draw.randrange(len(words) - 80)
        yield " ".join(words[start : start + draw.randint(3, 80)])


def write_records(name: str, records: Iterable[dict[str, Any]]) -> None:
    with Path(name).open("w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def write_inputs(scale: int) -> None:
    source = texts()
    examples = ({"text": text, "label": number % 3} for number, text in zip(count(), source))
    write_records("examples.jsonl", islice(examples, 10_000 * scale))
    write_records("quiz.jsonl", islice(examples, 30 * scale))
    turns = ([{"role": r, "content": next(source)} for r in ("user", "assistant")] for _ in count())
    write_records("chats.jsonl", ({"conversation": each} for each in islice(turns, 500 * scale)))
    Path("quiz.yaml").write_text(QUIZ)
    Path("texts").mkdir()
    for number, text in enumerate(islice(source, 1000 * scale)):
        Path(f"texts/{number}.txt").write_text(text, "utf-8")
    if scale == 1:
        deepy("train-tokenizer --input examples.jsonl --vocab-size 3000 --output ../tokenizer.json")
        template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
        Path("../chat_template.jinja").write_text(template)


def cases(scale: int) -> Iterator[Case]:
    def case(name: str, size: str, command: str, needs: str = "") -> Case:
        return Case(name, size, partial(deepy, command), needs)

    files, data = "1,000 text files", "data_path=a_text_document split=1"
    train_tokenizer = "train-tokenizer --input texts --vocab-size 3000 --output unused.json"
    yield case("train-tokenizer", files, train_tokenizer)
    preprocess = f"preprocess --input texts --output-prefix a --workers 1 {TOKENIZER}"
    yield case("preprocess", files, preprocess)
    chats = "preprocess-chat --input chats.jsonl --output-prefix b --workers 1 --tokenizer-path .."
    yield case("preprocess-chat", "500 conversations", chats)
    init = f"init --data a_text_document --device h100 --size 7B --world-size {64 * scale}"
    yield case("init", "7B parameters on 64 GPUs", init, "preprocess")
    labelled = f"text --step 1 --world-size 1 {BASE} task=classification"
    yield case("read examples", "10,000 examples", f"{labelled} train_data_paths=[examples.jsonl]")
    for name, keys in FAMILIES.items():
        step = partial(one_step, f"{keys} seq_length={200 * scale}")
        yield Case(f"step, {name}", "a sample of 200 tokens", step)

    model, keys = "4 layers", f"{BASE} {LLAMA} {data} num_layers={4 * scale} seq_length=16"
    start = [sys.executable, str(TRAIN), *keys.split(), "train_iters=1"]
    yield Case("start-up", model, partial(subprocess.run, start, check=True), "preprocess")
    yield case("train", model, f"train {keys} save=run checkpoint_factor=1", "preprocess")
    for action in ("list", "verify", "average --output mean"):
        yield case(f"checkpoints {action.split()[0]}", model, f"checkpoints {action} run", "train")
    yield case("export", model, "export --input_dir run --output_dir hf", "train")
    yield case("import", model, "generate --set load=hf device=cpu maximum_tokens=1", "export")

    small, quiz = "--set load=../1/hf device=cpu", "30 questions"
    yield case("predict", quiz, f"predict -i quiz.jsonl {small}", "export")
    yield case("eval", quiz, f"eval --eval_tasks quiz {small} eval_task_dir=.", "export")


def measure(work: Callable[[], object], folder: Path) -> str:
    """A cell of the table."""
    os.chdir(folder)
    sys.stdout.flush()
    if not (child := os.fork()):
        try:
            log = os.open("output.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
            os.dup2(log, 1)
            os.dup2(log, 2)
            start_clock()
            work()
            Path("seconds").write_text(f"{cpu_seconds() - _began:.2f}")
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    _, status, usage = os.wait4(child, 0)
    if status:
        sys.exit(Path("output.log").read_text())
    return f"{Path('seconds').read_text()} s, {usage.ru_maxrss / 1024:,.0f} MiB"


def with_prerequisites(names: set[str]) -> set[str]:
    needed = set(names)
    for case in reversed(list(cases(1))):
        if case.name in needed:
            needed.add(case.needs)
    return needed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", default=[""], help="the starts of the rows' names")
    arguments = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    os.environ |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    torch.set_num_threads(1)
    for module in IMPORTED:
        importlib.import_module(module)
    asked = {case.name for case in cases(1) if case.name.startswith(tuple(arguments.only))}
    needed = with_prerequisites(asked)
    print("| Work | Size | At that size | At ten times |\n|---|---|---|---|")
    with TemporaryDirectory() as root:
        small, large = Path(root, "1"), Path(root, "10")
        for scale, folder in [(1, small), (10, large)]:
            folder.mkdir()
            measure(partial(write_inputs, scale), folder)
        for one, ten in zip(cases(1), cases(10), strict=True):
            if one.name in needed:
                cells = measure(one.work, small), measure(ten.work, large)
                print(f"| {one.name} | {one.size} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
