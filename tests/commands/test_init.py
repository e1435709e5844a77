"""`deepy init`. No GPU is at hand, so a stand-in gives the properties of one."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from megatron.api import load
from megatron.commands.export import main as export
from megatron.commands.init.command import main
from megatron.commands.init.recipe import model_keys
from megatron.commands.plan import print_plan
from megatron.config import Config, read_files
from megatron.data import write_token_file
from megatron.errors import UserError
from megatron.model import count_parameters
from tests.support.harness import column, train


@pytest.fixture
def init(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def run(*flags, data=(corpus["data_path"],)):
        tokenizer = ["--tokenizer-type", "HFTokenizer", "--vocab-file", corpus["vocab_file"]]
        main(["--data", *data, *tokenizer, *flags])
        return read_files(["config.yml"])

    return run


def token_file(name, *lengths):
    random = np.random.default_rng(0)
    write_token_file(name, [random.integers(300, size=n).tolist() for n in lengths], 301)
    return name


def test_the_config_trains_as_written(init, corpus, capsys):
    name = "a: b #c 'é'"
    for ending in (".bin", ".idx"):
        Path(name + ending).symlink_to(corpus["data_path"] + ending)
    flags = "--size", "100k", "--tokens", "20k", "--seq-length", "32"
    written = init(*flags, data=[name])
    assert Config.from_settings(written).keys_without_effect() == []
    metrics = train(written.values | {"compile": False})
    assert 20_000 <= column(metrics, "tokens")[-1] < 21_000
    assert column(metrics, "valid_loss")[-1] < 0.9 * np.log(301)
    assert Path("runs/config/checkpoints/latest").is_file()

    export(["--input_dir", "runs/config/checkpoints", "--output_dir", "hf", "--precision", "fp32"])
    exported = AutoModelForCausalLM.from_pretrained("hf")
    assert exported.config.model_type == "qwen3"
    ours, text = load("runs/config/checkpoints"), "the cat sat on the mat"
    ids = torch.tensor([ours.tokenizer.tokenize(text)])
    log_prob = -exported(ids, labels=ids).loss.item() * (ids.numel() - 1)
    assert ours.score(text)["log_probability"] == pytest.approx(log_prob, abs=1e-3)

    with pytest.raises(UserError, match=r"config\.yml exists.* -o NAME\.yml, or pass --overwrite"):
        init("--size", "200k")
    assert init(*flags, data=[name]) == written
    second = Path("runs/config-2").absolute()
    assert init("--overwrite").values["save"] == f"{second}/checkpoints"
    assert f"logs in {second}\n" in capsys.readouterr().out


@settings(max_examples=25)
@given(st.floats(8, 12), st.sampled_from([256, 8192, 50257, 128256]))
def test_the_model_has_the_size_asked_for(exponent, vocabulary):
    model = Config.from_values(model_keys(int(10**exponent), vocabulary, 2048)).model
    matrices = model.block_weights(0) * model.num_layers
    embeddings = vocabulary * model.hidden_size * (1 + model.no_weight_tying)
    assert matrices + embeddings == pytest.approx(10**exponent, rel=0.12)
    assert 16 <= model.hidden_size / model.num_layers <= 256


def test_a_cluster_gets_a_layout_that_the_planner_finds_to_fit(init, capsys):
    written = init("--size", "70B", "--tokens", "2T", "--device", "H100", "--world-size", "64")
    config = Config.from_settings(written)
    assert count_parameters(config, 384) == pytest.approx(70e9, rel=0.03)
    assert (config.launch.num_nodes, config.launch.num_gpus) == (8, 8)
    assert (config.parallel.device, config.precision.compute) == ("cuda", "bf16")
    print_plan(written, None, top=1)
    own_layout = capsys.readouterr().out.partition("The fastest")[0]
    assert "64 x h100" in own_layout
    assert "\nfits: " in own_layout


@pytest.mark.parametrize("device", ["cpu", "b200"])
def test_the_plan_gives_the_memory_that_the_config_states(init, capsys, device):
    written = init("--size", "50M", "--device", device)
    stated = re.search(r"estimated ([\d.]+) GiB", Path("config.yml").read_text())[1]
    print_plan(written, None, device, top=1)
    planned = re.search(r"each rank .* ([\d.]+)\nfits: ", capsys.readouterr().out)[1]
    assert float(planned) == pytest.approx(float(stated), abs=0.06)


def test_trainium_gets_an_optimizer_that_it_runs(init):
    values = init("--size", "1B", "--device", "trn1", "--world-size", "32").values
    assert values["optimizer"]["type"] == "AdamW"


def test_the_gpus_at_hand_set_the_ranks_the_precision_and_the_memory(init, monkeypatch):
    old = SimpleNamespace(name="Tesla T4", major=7, minor=5, total_memory=15 * 2**30)
    monkeypatch.setattr("megatron.backends.cuda.CudaBackend.is_expected", lambda: True)
    monkeypatch.setattr("megatron.backends.cuda.CudaBackend.check_usable", lambda _: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: old)
    with pytest.raises(UserError, match="does not fit 3 x a100 with 15 GiB each"):
        init("--size", "30B")
    values = init().values
    assert (values["device"], values["num_gpus"], values["precision"]) == ("cuda", 3, "fp16")


@pytest.mark.parametrize(
    ("lengths", "split"),
    [
        ([200] * 100, "95, 5, 0"),
        ([10] * 100, "80, 20, 0"),  # five documents fill no sample
        ([5000], "1, 0, 0"),
        ([200, 5000], "2, 0, 0"),
    ],
)
def test_documents_are_held_out_where_there_are_enough(init, lengths, split):
    values = init(data=[token_file("text", *lengths)]).values
    assert values["split"] == split
    assert ("valid_tokens" in values) == (split.split(", ")[1] != "0")
    assert ("valid_tokens" in values) != (values.get("eval_iters") == 0)


def test_several_files_are_blended_by_size(init):
    files = [token_file("a", 3000), token_file("b", 1000)]
    values = init("--valid", token_file("held", 500), data=files).values
    assert values["train_data_weights"] == [3000, 1000]
    assert values["valid_data_paths"] == [str(Path("held").absolute())]
    assert values["valid_tokens"] == 500


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data", "notes.yml"], "then `deepy preprocess`"),
        (["--data", "shorts"], r"did you mean short\?"),
        (["--data", "short"], "too few for one sample"),
        (["-o", "notes.yml"], "notes.yml exists"),
        (["-o", "dangling.yml"], "dangling.yml exists"),
        (["-o", "config.txt"], r"ends in \.yml"),
        (["--size", "2T"], "--size can be at most"),
        (["--device", "abacus"], "--device is abacus"),
        (["--device", "h100", "--world-size", "12"], "no multiple of --gpus-per-host"),
    ],
)
def test_bad_input_writes_nothing(init, flags, message):
    Path("notes.yml").write_text("mine")
    Path("dangling.yml").symlink_to("absent")
    token_file("short", 20)
    before = set(Path().rglob("*"))
    with pytest.raises(UserError, match=message):
        init(*flags)
    assert set(Path().rglob("*")) == before
    assert Path("notes.yml").read_text() == "mine"
