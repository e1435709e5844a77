"""A run with a plugin layer, through the commands. Only a user's config imports the plugin."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from megatron import api
from megatron.checkpoint import config_with, open_checkpoint
from megatron.checkpoint.huggingface import Family
from megatron.checkpoint.huggingface.export import ExportOptions
from megatron.checkpoint.huggingface.export import export as export_model
from megatron.commands import checkpoints, export
from megatron.config import Settings
from megatron.errors import UserError
from tests.checkpoint.huggingface.helpers import our_logits, stored_tensors
from tests.support.harness import ROOT, column, read_metrics, run_script, train, write_config
from tests.support.plugins import forgetting_plugins  # noqa: F401

pytestmark = pytest.mark.usefixtures("forgetting_plugins")

# Under a name of its own, since other tests import the example into this process.
MIXER = (ROOT / "examples/conv_mixer.py").read_text().replace('("conv")', '("taps")')
TRAINING_ONLY = """
from megatron.config.callbacks import CallbackSpec
from megatron.config.optim.specs import OptimizerSpec
from megatron.config.registry import register
from megatron.data import DataSource, Sample
from megatron.objectives import TokenObjective
from megatron.training.callbacks import Callback
import torch

@register("counting")
class Counting(DataSource):
    def sample(self, request):
        return Sample(list(range(request.seq_length + 1)))

@register("doubled")
class Doubled(TokenObjective):
    def token_losses(self, tokens):
        return -2 * tokens.log_prob, {}

@register("idle")
class Idle(CallbackSpec):
    def build(self):
        return Callback()

@register("plain")
class Plain(OptimizerSpec):
    def build(self, groups, lr):
        return torch.optim.SGD(groups, lr)
"""
FAMILY = """
from megatron.checkpoint.huggingface import Layer, Modules
from megatron.checkpoint.huggingface.families.llama import Llama
from megatron.config.registry import register

@register("conv_llama")
class ConvLlama(Llama):
    lm_class = "ConvLlamaForCausalLM"
    rules = (*Llama.rules, Layer("mixer", "taps", kernel_size=("conv_kernel", 3)))
    block_modules = Llama.block_modules | {
        "attention": Modules("conv"),
        "attention.in_proj": Modules("conv.in_proj"),
        "attention.out_proj": Modules("conv.out_proj"),
    }
"""
LLAMA = {"norm": "rmsnorm", "activation": "swiglu", "pos_emb": "rotary", "mlp_width": 48}
LLAMA |= {"train_iters": 2, "checkpoint_factor": 1, "eval_iters": 0, "save": "save"}
TAPS = {"plugins": ["./taps.py"], "mixer": {"type": "taps", "kernel_size": 2}}


def exported(*words):
    export.main(["--input_dir", "save", "--output_dir", "out", *words])


@pytest.fixture
def refusal(capsys):
    def message_of_export(*words):
        with pytest.raises(SystemExit):
            exported(*words)
        assert not Path("out").exists()
        return capsys.readouterr().err

    return message_of_export


@pytest.fixture
def run(tiny):
    """Trained in another process, so this one has not imported the plugin."""
    Path("taps.py").write_text(MIXER + "open('imported', 'w').close()")
    train(values := tiny | LLAMA | TAPS)
    Path("imported").unlink()
    return values


def test_a_checkpoint_names_its_plugin_and_never_imports_it(run, refusal):
    assert open_checkpoint("save").plugins == {"model": {"mixer taps": "./taps.py"}}
    average = ["average", "save", "--output", "mean"]
    for attempt in (lambda: api.load("save"), lambda: checkpoints.main(average)):
        with pytest.raises(UserError, match=r"needs the mixer taps.*`plugins: \[./taps.py\]`"):
            attempt()
    assert "needs the mixer taps" in refusal()
    assert not Path("imported").exists()

    Path("taps.py").rename("moved.py")
    assert re.search("mixer is .*taps.*but attention there", refusal("--plugins", "moved.py"))
    checkpoints.main([*average, "--plugins", "moved.py"])
    assert open_checkpoint("mean").plugins == open_checkpoint("save").plugins
    assert api.load("mean", plugins=["moved.py"]).generate("The", maximum_tokens=2)


def test_a_plugin_family_exports_and_imports_a_plugin_layer(run, refusal):
    Path("family.py").write_text(FAMILY.replace('"attention": Modules("conv"),', ""))
    Path("whole.py").write_text(FAMILY.replace("conv_llama", "whole"))
    message = refusal("--plugins", "taps.py", "family.py")
    assert "conv_llama has no name for the tensor block0.attention.kernel" in message
    exported("--plugins", "whole.py", "--architecture", "whole")
    config = json.loads(Path("out/config.json").read_text())
    assert (config["model_type"], config["conv_kernel"]) == ("whole", 2)
    assert stored_tensors(Path("out"))["model.layers.1.conv.kernel"].shape == (32, 2)
    assert torch.equal(our_logits("out"), our_logits("save"))

    del Family.registry["whole"]
    Path("trap.py").write_text("open('trap', 'w').close()")
    Path("out/config.json").write_text(json.dumps(config | {"plugins": ["./trap.py"]}))
    with pytest.raises(UserError, match=r"model_type is 'whole'.*plugins"):
        api.load("out")
    assert not Path("trap").exists()


def test_weights_load_without_the_plugins_that_only_training_needs(tiny):
    Path("extras.py").write_text(TRAINING_ONLY + "open('imported', 'w').close()")
    values = {"plugins": ["extras"], "callbacks": ["idle"], "optimizer": "plain", "task": "doubled"}
    train(tiny | LLAMA | values | {"data_source": "counting", "data_path": None})
    Path("imported").unlink()
    assert open_checkpoint("save").plugins.keys() == {"callbacks", "optim", "data", "task"}
    assert api.load("save").generate("The", maximum_tokens=2)
    exported()
    assert Path("out/model.safetensors").exists() and not Path("imported").exists()


def test_stored_keys_import_nothing(tiny):
    train(tiny | LLAMA)
    Path("trap.py").write_text("open('trap', 'w').close()")
    checkpoint = open_checkpoint("save")
    checkpoint.settings |= {"plugins": ["./trap.py"], "optimizer": {"type": "trap.Optimizer"}}
    assert config_with(Settings(), checkpoint).plugins.plugins == []
    export_model(checkpoint, Path("out"), ExportOptions())
    assert not Path("trap").exists()


def test_a_run_resumes_after_its_plugin_has_moved(run):
    Path("lib").mkdir()
    shutil.move("taps.py", "lib/renamed.py")
    metrics = train(run | {"plugins": ["lib/renamed.py"], "train_iters": 3, "lr_decay_iters": 2})
    assert column(metrics, "step") == [1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ["plan", "--device", "cpu"],
        ["text", "--step", "1"],
        ["bench", "--set", "bench_steps=1"],
        ["train.py", "--debug"],
        ["script.py"],
    ],
    ids=lambda words: words[0],
)
def test_every_command_imports_it(tiny, words):
    Path("taps.py").write_text(MIXER)
    Path("script.py").write_text(
        "from megatron.neox_arguments import NeoXArgs\n"
        "assert NeoXArgs.consume_neox_args().mixer[0]['kernel_size'] == 2\n"
    )
    config = write_config(Path("a.yml"), tiny | LLAMA | TAPS)
    done = run_script("deepy.py", words[0], config, *words[1:])
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_a_rank_that_deepy_did_not_start_imports_it(tiny):
    Path("taps.py").write_text(MIXER)
    done = run_script("train.py", write_config(Path("a.yml"), tiny | LLAMA | TAPS))
    assert done.returncode == 0, done.stderr
    assert column(read_metrics(tiny["log_dir"]), "step") == [1, 2]
