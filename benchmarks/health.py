"""The health checks on real loss curves, and what they and the identity checks cost.

    python benchmarks/health.py [--model EleutherAI/pythia-14m]

`--model` adds the fine-tuning of a Hugging Face model. It ends with status 1 on a wrong verdict.
"""

import argparse
import cProfile
import inspect
import json
import pstats
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

from megatron.checkpoint import Counters
from megatron.config import Settings, TokenizerConfig
from megatron.data import write_token_file
from megatron.errors import UserError
from megatron.mpu.startup import leave_job
from megatron.tokenizer import build_tokenizer, train_byte_level_bpe
from megatron.training import loop, rerun, starting
from megatron.training.callbacks import health
from megatron.training.logging.log_folder import LogFolder

Values = dict[str, Any]
PROSE = [text[at : at + 1500] for text in topics.values() for at in range(0, len(text), 1500)]
CODE = [inspect.getsource(module) for module in (argparse, inspect, pstats, random, tempfile)]


class Case(NamedTuple):
    name: str
    values: Values
    is_healthy: bool = True


def at_rate(rate: float) -> Values:
    return {"optimizer": {"type": "Adam", "params": {"lr": rate}}}


def token_file(prefix: Path, texts: list[str], tokenizer_keys: Values) -> str:
    tokenizer = build_tokenizer(TokenizerConfig(**tokenizer_keys))
    write_token_file(str(prefix), tokenizer.tokenize_batch(texts), tokenizer.vocab_size)
    return str(prefix)


def examples(path: Path, is_regression: bool) -> str:
    """Pieces of prose and code. A tenth of the class labels are wrong, as in real data."""
    draw, records = random.Random(0), []
    for _ in range(2000):
        is_code = draw.random() < 0.5
        source = draw.choice(CODE if is_code else PROSE)
        text = source[(at := draw.randrange(max(len(source) - 60, 1))) : at + 60] + "."
        label = text.count(" ") + 0.5 if is_regression else int(is_code != (draw.random() < 0.1))
        records.append(json.dumps({"text": text, "label": label}))
    path.write_text("\n".join(records))
    return str(path)


def cases(folder: Path, model: str | None) -> Iterator[Case]:
    tokenizer = {"tokenizer_type": "HFTokenizer", "vocab_file": str(folder / "tokenizer.json")}
    train_byte_level_bpe(PROSE, 512).save(tokenizer["vocab_file"])
    prose, code = (token_file(folder / n, t, tokenizer) for n, t in (("a", PROSE), ("b", CODE)))
    shared: Values = {"log_interval": 1, "eval_iters": 0, "device": "cpu", "compile": False}
    base = shared | tokenizer | at_rate(5e-3) | {"train_data_paths": [prose], "warmup": 0.1}
    base |= {"num_layers": 1, "hidden_size": 64, "num_attention_heads": 4, "train_batch_size": 8}
    base |= {"max_position_embeddings": 32, "train_iters": 400, "lr_decay_style": "cosine"}
    yield Case("pretraining, with warm-up", base | {"save": str(folder / "base")})
    blend = {"train_data_paths": [prose, code], "train_batch_size": 1}
    yield Case("prose and code, one sample a step", base | blend)
    phase = {"data_phases": [{"step": 341, "train_data_paths": [code]}]}
    yield Case("a phase of other data near the end", base | phase)
    loaded = base | {"load": str(folder / "base")}
    yield Case("re-warming", loaded | {"no_load_optim": True, "train_iters": 600, "warmup": 0.03})
    tuned = loaded | {"finetune": True, "train_iters": 200}
    yield Case("fine-tuning on code", tuned | {"train_data_paths": [code]})
    for name, is_regression in (("classification", False), ("regression", True)):
        data = [examples(folder / f"{name}.jsonl", is_regression)]
        task = {"task": "classification", "train_data_paths": data, "train_batch_size": 1}
        yield Case(f"{name}, one example a step", tuned | task | {"train_iters": 400})
    hot = loaded | {"no_load_optim": True, "train_iters": 600, "lr_decay_style": "constant"}
    yield Case("a rate that climbs to 1", hot | at_rate(1) | {"warmup": 0.33}, is_healthy=False)
    jump = at_rate(10) | {"warmup": 0, "train_iters": 440}
    yield Case("a rate of 10", hot | jump, is_healthy=False)
    if model:
        theirs = {"tokenizer_type": "HFTokenizer", "vocab_file": model}
        data = [token_file(folder / "c", PROSE, theirs)]
        tuned = shared | {"load": model, "train_data_paths": data, "seq_length": 64}
        tuned |= {"train_batch_size": 1, "train_iters": 60, "warmup": 0.1}
        yield Case(f"fine-tuning {model}, one sample a step", tuned | at_rate(3e-5))


def train(values: Values) -> str:
    """Returns the verdict."""
    with redirect_stdout(StringIO()) as output:
        try:
            loop.train(Settings().updated(values, "the benchmark"))
        except UserError as error:
            if "has diverged" not in str(error):
                raise
            return "failed"
    return "warned" if "has diverged" in output.getvalue() else "healthy"


def report_cost(values: Values, losses: list[float], step_seconds: float) -> None:
    rules, counters = health.Rules(0.5, 7.0), Counters()
    began = time.process_time()
    for loss in losses * 20:
        record = rules.after_step(counters, loss, 8, has_new_data=False)
        rules.has_diverged(record), rules.has_diverged(counters.health)
        counters = counters.model_copy(update={"health": record})
    seconds = (time.process_time() - began) / len(losses * 20)
    print(
        f"a step's checks: {seconds * 1e6:.0f} us, {seconds / step_seconds:.2%} of the first case's"
    )

    with cProfile.Profile(time.process_time) as profile:
        train(values | {"s3_path": f"{values['save']}-upload"})
    checks: list[Any] = [starting._check_folders_are_free, LogFolder.claim, rerun.check_load]
    checks += [rerun.check_fixed_keys, rerun.check_steps_are_left]
    names = {check.__name__ for check in checks} | {"start_at", "read_finite"}
    times = pstats.Stats(profile).get_stats_profile().func_profiles
    print(f"a resume's checks: {sum(times[name].cumtime for name in names) * 1e3:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a Hugging Face folder or name")
    model, wrong = parser.parse_args().model, 0
    with tempfile.TemporaryDirectory() as name:
        runs = []
        for number, case in enumerate(cases(Path(name), model)):
            values = case.values | {"log_dir": f"{name}/logs{number}"}
            verdict = train(values)
            lines = Path(values["log_dir"], "metrics.jsonl").read_text().splitlines()
            records = [
                record for record in map(json.loads, lines) if record.get("loss") is not None
            ]
            losses = [record["loss"] for record in records]
            runs.append((values, losses, min(record["step_seconds"] for record in records)))
            wrong += verdict != ("healthy" if case.is_healthy else "failed")
            print(
                f"{case.name}: {verdict}; {len(lines)} steps, losses from {min(losses):.3g} to "
                f"{max(losses):.3g}, the last ten {sum(losses[-10:]) / 10:.3g}",
                flush=True,
            )
        report_cost(*runs[0])
    leave_job()
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
