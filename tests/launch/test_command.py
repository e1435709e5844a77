"""`deepy.py` as users run it."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from megatron.launch.cli import main
from megatron.launch.commands import COMMANDS, TOOLS
from tests.support.harness import ROOT, column, read_metrics, run_script, train, write_config


@pytest.fixture
def config(tiny, tmp_path):
    return write_config(tmp_path / "a $b 'c'.yml", tiny)


def assert_one_message(result, pattern, status=2):
    assert result.returncode == status, result.stderr
    assert re.fullmatch(rf"error: .*{pattern}.*\n", result.stderr), result.stderr


def test_a_closed_pipe_ends_a_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, ROOT / "deepy.py", "configs"]
    with os.fdopen(writer, "w") as output:
        result = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (141, "")


def test_train_stop_and_resume_on_another_layout(tiny, config, tmp_path):
    expected = train(tiny | {"log_dir": str(tmp_path / "expected")})
    command = ["train.py", config, "--set", "save=the $run", "peak_theoretical_tflops=1"]
    first = run_script(
        "deepy.py", *command, "pipe_parallel_size=2", "exit_interval=6", cwd=tmp_path
    )
    second = run_script("deepy.py", *command, cwd=tmp_path)
    assert (first.returncode, first.stderr, second.returncode, second.stderr) == (0, "", 0, "")
    assert "resuming from the $run/global_step6 at step 6" in second.stdout
    actual = read_metrics(tiny["log_dir"])
    assert column(actual, "loss") == pytest.approx(column(expected, "loss"), abs=1e-4)
    assert column(actual, "tokens") == [128 * step for step in range(1, 11)]
    neox_line = (
        r"^ samples/sec: \d+\.\d{3} \| iteration {8}7/ {6}10 \| elapsed time per iteration \(ms\): "
        r"\d+\.\d \| learning rate: 1\.000E-03 \| approx flops per GPU: \d+\.\d[KMG]FLOPS \| "
        r"MFU: \d+\.\d\d% \| HFU: \d+\.\d\d% \| lm_loss: \d\.\d{6}E\+00 \| number of skipped "
        r"iterations:   0 \| number of nan iterations:   0 \|"
    )
    assert re.search(neox_line, second.stdout, re.MULTILINE)
    assert "\n validation results at iteration 10 | lm_loss value: " in second.stdout
    [copy] = Path(tiny["log_dir"]).glob("*_stdout.txt")
    assert copy.read_text() == first.stdout + second.stdout


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (["--set", "num_layer=2"], r"unknown key num_layer\. Did you mean num_layers\?"),
        (["--set", "model_parallel_size=3"], "must divide num_attention_heads"),
        (["--set", "model_parallel_size=2", "num_gpus=3"], "needs a multiple of 2 processes"),
        (["absent.yml"], "cannot read the config file absent.yml"),
        (["--set", "data_path=absent"], "data_path: .*absent"),
    ],
)
def test_bad_input_ends_in_one_message(config, arguments, pattern):
    assert_one_message(run_script("deepy.py", "train.py", config, *arguments), pattern)


WITHOUT_AGENTS = """
from megatron.launch import cli, job
del job.Launcher._lead_hosts
cli.main()
"""


@pytest.mark.parametrize(
    ("mistakes", "message"),
    [
        ("sead=1", "Did you mean seed?"),
        ("data_path=absent", "data_path: cannot read absent.idx"),
        ("vocab_file=absent.json", "vocab_file: there is no file absent.json"),
        ("load=absent", "load: there is no checkpoint at absent"),
        ("load=nobody/nothing", "cannot be fetched from the Hugging Face hub"),
        ("tokenizer_type=HFTokenizer vocab_file=nobody/nothing", "cannot be fetched"),
        ("hf_config=absent/config.json", "hf_config: there is nothing at absent/config.json"),
        ("num_gpus=3 model_parallel_size=2", "needs a multiple of 2 processes"),
        ("num_gpus=3", "The number of data ranks must be one of"),
        (f"plugins={ROOT}/examples/conv_mixer.py sead=1", "Did you mean seed?"),
    ],
)
def test_a_config_error_needs_no_pytorch(config, tmp_path, mistakes, message):
    (script := tmp_path / "no_agents.py").write_text(WITHOUT_AGENTS)
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1", "HF_HUB_OFFLINE": "1"}
    words = ["train.py", config, "--set", *mistakes.split()]
    result = run_script(script, *words, env=environment, cwd=tmp_path)
    assert (result.returncode, message in result.stderr) == (2, True)
    assert "pydantic" in imported(result) and "torch" not in imported(result)


def imported(result):
    return set(re.findall(r"^import time:.*\| +(\S+)$", result.stderr, re.MULTILINE))


@pytest.mark.parametrize("words", [["--help"], ["train", "--help"], ["sweep", "--help"]])
def test_the_help_needs_no_config_types(words):
    result = run_script("deepy.py", *words, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.stdout.startswith("usage: deepy ")
    assert "argparse" in imported(result) and not {"pydantic", "numpy"} & imported(result)


def test_the_help_lists_each_command_once_in_80_columns(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    text = capsys.readouterr().out
    assert sorted(re.findall(r"^  ([a-z-]+)  ", text, re.MULTILINE)) == sorted(
        [*COMMANDS, *TOOLS, "--version"]
    )
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize(
    ("word", "advice"), [("trian", "Did you mean train?"), ("a.yml", "deepy train a.yml")]
)
def test_a_wrong_command_gets_advice(word, advice, capsys):
    with pytest.raises(SystemExit):
        main([word])
    assert advice in capsys.readouterr().err


def test_allocated_gpus_that_do_not_work_stop_the_run(config):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "63"}
    result = run_script("deepy.py", "train.py", config, "--set", "device=auto", env=environment)
    assert_one_message(result, "meant for GPUs.*device=cpu")


USERS_SCRIPT = """
from megatron import mpu, print_rank_0
from megatron.engines import TorchEngine
from megatron.neox_arguments import NeoXArgs
from megatron.training import pretrain

args = NeoXArgs.consume_neox_args(overwrite_values={"eval_iters": 0})
args.configure_distributed_args()
args.build_tokenizer()
args.initialize_tensorboard_writer()
args.log_interval = 2
print_rank_0("ranks", mpu.get_data_parallel_world_size(), "vocabulary", args.tokenizer.vocab_size)

update = TorchEngine.update
def faulty(engine):
    if args.rank == 1 and engine.optimizer.updates == 4:
        raise ZeroDivisionError("in step 5")
    return update(engine)
TorchEngine.update = faulty
pretrain(neox_args=args)
"""


def test_a_users_script_runs_and_its_exception_is_shown_once(tiny, config, tmp_path):
    (tmp_path / "train.py").write_text(USERS_SCRIPT)
    result = run_script("deepy.py", "train.py", config, "--set", "num_gpus=2", cwd=tmp_path)
    assert result.stdout.count("ranks 2 vocabulary 301") == 1
    assert column(read_metrics(tiny["log_dir"]), "step") == [2, 4]
    assert result.returncode == 1
    assert result.stderr.startswith("error: rank 1 failed:\nTraceback")
    assert result.stderr.count("Traceback") == 1
    assert result.stderr.splitlines()[-2] == "ZeroDivisionError: in step 5"


@pytest.mark.slow
def test_under_torchrun(tiny, config, tmp_path):
    expected = train(tiny | {"log_dir": str(tmp_path / "expected")})
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    script = [ROOT / "train.py", config, "--set", "model_parallel_size=2"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, *script]
    subprocess.run(command, env=environment, check=True, timeout=300)
    actual = read_metrics(tiny["log_dir"])
    assert column(actual, "loss") == pytest.approx(column(expected, "loss"), abs=1e-4)


def test_plan_needs_no_data(tmp_path):
    configs = ["-d", ROOT / "configs", "llama-70B", "local_setup"]
    result = run_script("deepy.py", "plan", *configs, "--world-size", "512", cwd=tmp_path)
    assert "layout: 128 data x 4 tensor x 1 pipeline, sequence parallel" in result.stdout
    assert "1024 samples of 8192 tokens = 2 micro-batch x 4 accumulation x 128" in result.stdout
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_the_demo_learns(tmp_path):
    result = run_script("tools/demo.py", tmp_path / "demo")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("device: cpu, compiled") == 2
    loss, entropy = re.search(r"loss ([\d.]+), against .* of ([\d.]+)\. ", result.stdout).groups()
    assert float(loss) < float(entropy) - 1.5
