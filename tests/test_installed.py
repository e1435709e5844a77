"""deepy as its users install it, and the shipped configs by name."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest

from megatron.config.parsing.command_line import parse_settings
from megatron.errors import UserError
from megatron.installation import install_command, requirements
from tests.support.harness import ROOT, column, read_metrics, run_script
from tests.support.installed import install, installed_wheel, run


@pytest.fixture(params=["wheel", "git"])
def installed(request, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    is_wheel = request.param == "wheel"
    return installed_wheel(tmp_path_factory) if is_wheel else install(tmp_path, "git")


@pytest.mark.slow
def test_from_text_to_an_exported_model(installed):
    def deepy(command):
        return run(installed / "deepy", *command.split())

    Path("text.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in topics.values()))
    deepy("train-tokenizer --input text.jsonl --vocab-size 512 --output data/tokenizer.json")
    deepy(
        "preprocess --input text.jsonl --output-prefix data/corpus --append-eod "
        "--tokenizer-type HFTokenizer --vocab-file data/tokenizer.json"
    )
    configs = "laptop local_setup --set train_iters=20 eval_iters=0 compile=false device=cpu"
    deepy(f"train {configs} exit_interval=10")
    assert "at step 10" in deepy(f"train {configs}")
    assert column(read_metrics("logs"), "step") == [10, 20]
    Path("prompts.txt").write_text("The return value\n")
    deepy(f"generate {configs} maximum_tokens=4 -i prompts.txt -o samples.jsonl")
    assert json.loads(Path("samples.jsonl").read_text())["context"] == "The return value"
    deepy("export --input_dir checkpoints --output_dir model")
    assert json.loads(Path("model/config.json").read_text())["hidden_size"] == 128
    assert deepy("report logs") == "wrote report.html\n"
    assert deepy("configs laptop") == (ROOT / "configs/laptop.yml").read_text()

    absent = "from megatron.errors import import_optional as i; i('absent', 'it', 'ftfy')"
    error = subprocess.run([installed / "python", "-c", absent], capture_output=True, text=True)
    command = shlex.split(error.stderr.rpartition("run: ")[2])
    assert command[0] == str(installed / "python")
    assert "already satisfied: ftfy" in run(*command, "--no-index")


def test_without_pip_the_install_command_is_uvs(monkeypatch):
    monkeypatch.setattr(sys, "path", [])  # so that pip is not found
    expected = ["uv", "pip", "install", "--python", sys.executable, *requirements("deepspeed")]
    assert shlex.split(install_command("deepspeed")) == expected


def test_every_extra_that_the_code_names_exists():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "megatron").rglob("*.py"))
    named = re.findall(r"(?:import_optional|install_command)\([^()]*?(\w+)[\"'],?\s*\)", source)
    assert {"wandb", "s3", "eval"} <= set(named)
    assert all(map(requirements, named))


def test_a_bare_name_is_a_shipped_config_unless_the_user_has_that_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = parse_settings(["LLAMA-7b", "--set", "seed=3", "muon"]).values
    assert (values["hidden_size"], values["optimizer"]["type"], values["seed"]) == (4096, "Muon", 3)
    for words in (["laptop.yml"], ["mine/laptop"], ["-d", "mine", "laptop"]):
        with pytest.raises(UserError, match="write laptop alone"):
            parse_settings(words)
    Path("laptop.yml").write_text("seed: 5")
    assert parse_settings(["laptop"]).values == {"seed": 5}


@pytest.mark.parametrize(
    ("command", "answer"),
    [
        ("--help", "train-tokenizer"),
        ("init --help", "--world-size"),
        ("export --help", "--input_dir"),
        ("checkpoints --help", "average"),
        ("configs", "pythia-70M"),
        ("train laptop", "there is no training data"),
        ("generate --set load=absent temprature=1", "Did you mean temperature?"),
    ],
)
def test_help_and_config_errors_need_no_pytorch(command, answer, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    result = run_script("deepy.py", *command.split())
    assert answer in result.stdout + result.stderr
    imported = re.findall(r"\| +(\S+)$", result.stderr, re.MULTILINE)
    assert "argparse" in imported
    assert "torch" not in imported


def test_advice_to_install_an_extra_does_not_break_setuptools():
    """The compiler imports it, which may be after a warning about a missing tracker."""
    code = "from megatron.installation import *; install_command('ftfy'); import setuptools"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
