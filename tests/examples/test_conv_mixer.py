import shutil

import pytest
import torch
import torch.nn.functional as F

from megatron.errors import UserError
from megatron.inference.decoding import Prompt, Sampling, continue_prompts
from megatron.model import Context
from tests.inference.helpers import random_model, read_samples
from tests.support.harness import ROOT, column, read_metrics, run_script, write_config
from tests.support.probes import assert_same_step, first_step, first_steps, layout

FILE = ROOT / "examples" / "conv_mixer.py"
HYBRID = {"plugins": [str(FILE)], "mixer": [{"type": "conv", "kernel_size": 4}, "attention"]}


def test_it_trains_and_generates_on_two_ranks_from_another_folder(tiny, tmp_path):
    shutil.copy(FILE, tmp_path)
    values = tiny | HYBRID | layout(tensor=2, sequence=True)
    values |= {"plugins": ["./conv_mixer.py"], "save": "save", "maximum_tokens": 5}
    config = write_config(tmp_path / "config.yml", values)
    (tmp_path / "prompts.txt").write_text("a\nThe value of\n")
    for command in (["train.py", config], ["generate.py", config, "-i", "prompts.txt"]):
        done = run_script("deepy.py", *command, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    losses = column(read_metrics(values["log_dir"]), "loss")
    assert losses[-1] < losses[0] - 0.2
    assert [sample["length"] for sample in read_samples(tmp_path / "samples.txt")] == [5, 5]


def test_it_is_pytorchs_convolution_on_each_document():
    mixer = random_model(**HYBRID).model.module.blocks[0].attention
    x, lengths = torch.randn(12, 32), [2, 7, 3]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    expected = []
    for document in x.split(lengths):
        value, in_gate, out_gate = (
            F.linear(document, mixer.in_proj.weight[i::3]) for i in range(3)
        )
        padded = F.pad((value * in_gate).T, (3, 0))
        mixed = F.conv1d(padded, mixer.kernel.flip(1)[:, None], groups=32).T
        expected.append(F.linear(mixed * out_gate, mixer.out_proj.weight))
    found = mixer(x, Context(positions, documents=positions))
    torch.testing.assert_close(found, torch.cat(expected), atol=1e-4, rtol=1e-4)


def test_cached_decoding_of_unequal_prompts_equals_a_full_pass():
    model, widths = random_model(**HYBRID), []
    model.tokenizer._eod = -1  # so that no row ends early
    model.model.module.register_forward_pre_hook(lambda _, x: widths.append(x[0].shape[1]))
    prompts = [Prompt(list(range(1, 1 + length)), 6) for length in (1, 20, 3)]
    results = continue_prompts(model, prompts, Sampling(temperature=1), keep_logits=True)
    assert widths == [20, 1, 1, 1, 1, 1]
    for prompt, result in zip(prompts, results, strict=True):
        whole = model.model.forward(Context(torch.tensor([[*prompt.tokens, *result.tokens]])))
        expected = whole[0, len(prompt.tokens) - 1 : -1]
        torch.testing.assert_close(torch.tensor(result.logits), expected, atol=1e-4, rtol=1e-4)


def test_gradients_equal_one_process(tiny):
    values = tiny | HYBRID | {"document_masking": True, "hidden_dropout": 0.1}
    layouts = [
        layout(tensor=2),
        layout(tensor=2, sequence=True, selective_recompute=True),
        layout(pipe=2, pipeline_schedule="zero_bubble"),
        layout(data=2, zero=3, checkpoint_activations=True),
    ]
    expected = first_step(values)
    for actual in first_steps([values | keys for keys in layouts]):
        assert_same_step(actual, expected)


@pytest.mark.slow
def test_compiled_gradients_equal_one_process(tiny):
    keys = layout(tensor=2, pipe=2, sequence=True, pipeline_schedule="zero_bubble", compile=True)
    assert_same_step(first_step(tiny | HYBRID | keys), first_step(tiny | HYBRID))


def test_context_parallelism_is_refused_by_name():
    with pytest.raises(UserError, match=r"context_parallel_size.*the mixer conv"):
        random_model(**HYBRID, context_parallel_size=2)
