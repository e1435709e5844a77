"""The commands that take a model, a config or logs never replace their input or other work."""

import importlib.util
import json
import os
import shlex
import shutil
from pathlib import Path
from unittest import mock

import pytest

from megatron.inference import evaluation
from megatron.inference.loading import StoredModel
from megatron.launch.commands import COMMANDS
from tests.checkpoint.huggingface.helpers import random_model
from tests.inference.helpers import settings
from tests.preprocessing.commands import deepy, names_in, refused, snapshot, write_texts
from tests.support.harness import run_ranks, run_script, write_config

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
ROOT = Path(__file__).parents[2]


@pytest.fixture
def model(corpus):
    random_model("llama").save_pretrained("model")
    shutil.copy(corpus["vocab_file"], "model")
    write_config(Path("a.yml"), {"load": "model", "device": "cpu", "maximum_tokens": 2})


def _outcomes(folder, commands):
    """Run the scripts' own entries. `rm` of a receipt gives the file of an earlier release."""
    os.chdir(folder)
    outcomes = []
    for name, *words in map(shlex.split, commands):
        before = snapshot(".")
        try:
            with mock.patch("megatron.launch.commands.as_rank"):
                Path(*words).unlink() if name == "rm" else COMMANDS[name].main(words)
            outcomes.append("done")
        except Exception as error:
            outcomes.append(str(error) if snapshot(".") == before else "changed a file")
    return outcomes


def check(*cases):
    [outcomes] = run_ranks(1, _outcomes, Path.cwd(), [command for command, _ in cases])
    for (command, expected), outcome in zip(cases, outcomes, strict=True):
        assert expected in outcome, command


def test_predict(model):
    write_texts("data/train.jsonl", ["one", "two"])
    write_texts("valid.jsonl", ["three"])
    Path("link.jsonl").symlink_to("valid.jsonl")
    predict = "predict a.yml -i valid.jsonl"
    check(
        (f"{predict} -o data/train.jsonl", "exists, and is not this command's output"),
        (f"{predict} -o link.jsonl --overwrite", "is part of the input"),
        (f"{predict} -o model/config.json --overwrite", "is part of the input"),
        (f"{predict} -o a.yml --overwrite", "is part of the input"),
        *[(predict, "done")] * 2,
        ("predict a.yml -i data", "holds other work"),
        ("rm .predictions.jsonl.deepy", "done"),
        ("predict a.yml -i data", "holds other work"),
        (predict, "done"),
        ("predict a.yml -i data --overwrite", "done"),
        *[("predict a.yml -i data -o data/out.jsonl", "done")] * 2,
    )
    assert Path("predictions.jsonl").read_text() == Path("data/out.jsonl").read_text()


def test_generate(model):
    Path("prompts.txt").write_text("one\ntwo")
    check(
        *[("generate a.yml", "done")] * 2,
        ("generate a.yml -i prompts.txt", "samples.txt holds other work"),
        ("generate a.yml -i prompts.txt -o prompts.txt --overwrite", "is part of the input"),
        ("rm .samples.txt.deepy", "done"),
        ("generate a.yml --set num_samples=2", "holds other work"),
        ("generate a.yml", "done"),
        ("generate a.yml -i prompts.txt --overwrite", "done"),
        *[("generate a.yml -o model/samples.txt", "done")] * 2,
    )
    assert len(Path("samples.txt").read_text().splitlines()) == 2


@pytest.mark.slow
def test_the_launcher_hands_overwrite_to_the_ranks_and_train_does_not_take_it(model):
    Path("samples.txt").write_text("mine")
    assert run_script("deepy.py", "generate.py", "a.yml", "--overwrite", cwd=".").returncode == 0
    assert json.loads(Path("samples.txt").read_text())["context"] == ""
    refused("train a.yml --overwrite", "unrecognized arguments: --overwrite")


def test_two_evaluations_in_one_second_keep_both_results(model, monkeypatch):
    stored = StoredModel.find(settings({"load": "model"}))
    monkeypatch.setattr(evaluation.time, "strftime", lambda _: "now")
    for text in "ab":
        evaluation.results_file(stored).write([text])
    assert [path.read_text() for path in sorted(Path().glob("eval_results_now*"))] == ["a\n", "b\n"]


def test_bench(tiny):
    write_config(Path("a.yml"), tiny | {"bench_steps": 1, "bench_warmup_steps": 0})
    bench = "bench a.yml --set bench_output=b.json"
    check(
        *[(bench, "done")] * 2,
        (f"{bench} num_layers=1", "b.json holds other work"),
        (f"{bench} --set bench_output=a.yml --overwrite", "is part of the input"),
        (f"{bench} --set bench_output={tiny['data_path']}.bin --overwrite", "is part of the input"),
        ("rm .b.json.deepy", "done"),
        (bench, "done"),
        (f"{bench} num_layers=1 --overwrite", "done"),
    )


def test_plan(tiny):
    write_config(Path("a.yml"), tiny)
    plan = "plan a.yml --device h100 --top 1 --output"
    for _ in range(2):
        deepy(f"{plan} p.yml --world-size 1")
    refused(f"{plan} p.yml --world-size 2", "p.yml holds other work")
    refused(f"{plan} a.yml --world-size 1 --overwrite", "is part of the input")
    refused(f"{plan} p.yml p.yml --world-size 1 --overwrite", "is part of the input")
    deepy(f"{plan} p.yml --world-size 2 --overwrite")
    assert "2 x h100" in Path("p.yml").read_text()


def test_init(corpus):
    tokenizer = f"--tokenizer-type HFTokenizer --vocab-file {corpus['vocab_file']}"
    init = f"init --data {corpus['data_path']} {tokenizer} --device h100 --size 1M"
    deepy(init)
    first = Path("config.yml").read_text()
    Path("runs/config").mkdir(parents=True)  # its run has begun
    deepy(init)
    assert Path("config.yml").read_text() == first
    refused(f"{init} --size 2M", "config.yml exists, and holds another config")
    deepy(f"{init} --size 2M --overwrite")
    assert "runs/config-2/checkpoints" in Path("config.yml").read_text()


@pytest.mark.parametrize("has_receipt", [True, False], ids=["ours", "an earlier release's"])
def test_report(has_receipt, monkeypatch):
    monkeypatch.setattr("megatron.report.page.get_plotlyjs", str)  # slow to compress
    for name in "ab":
        Path(name).mkdir()
        Path(name, "metrics.jsonl").write_text('{"step": 1, "loss": 2}\n')
    deepy("report a")
    if not has_receipt:
        Path(".report.html.deepy").unlink()
    refused("report b", "report.html holds other work")
    refused("report a -o a/metrics.jsonl --overwrite", "is part of the input")
    Path("a/metrics.jsonl").write_text('{"step": 1, "loss": 2}\n{"step": 2, "loss": 1.2345}\n')
    deepy("report a")
    assert "1.2345" in Path("report.html").read_text()
    deepy("report b --overwrite")
    assert "1.2345" not in Path("report.html").read_text()


def test_the_demo_removes_only_its_own_files():
    spec = importlib.util.spec_from_file_location("demo", ROOT / "tools/demo.py")
    spec.loader.exec_module(demo := importlib.util.module_from_spec(spec))
    mine = ["demo/NOTES.txt", "demo/checkpoints/global_step1/NOTES.txt", "demo/data/mine.jsonl"]
    for name in [*mine, "demo/prompts.txt", "demo/checkpoints/global_step2/manifest.json"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    with pytest.raises(SystemExit, match="files that the demo did not make"):
        demo.enter_fresh(Path("demo"), overwrite=True)
    Path("demo", demo.MARKER).write_text("finished")
    os.utime(Path("demo", demo.MARKER), (1, 1))
    with pytest.raises(SystemExit, match="is newer than the demo"):
        demo.enter_fresh(Path("demo"), overwrite=False)
    demo.enter_fresh(Path("demo"), overwrite=True)
    os.chdir("..")
    assert set(snapshot("demo")) == {*mine, f"demo/{demo.MARKER}"}
    assert names_in("demo/checkpoints") == ["global_step1"]
