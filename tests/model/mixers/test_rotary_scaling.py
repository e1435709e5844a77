"""The rotary scalings against `transformers`, and extending a trained model's context."""

import re
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.config.model.attention import RotarySettings
from megatron.config.model.attention_types import RopeScaling
from megatron.errors import UserError
from megatron.model import Context
from megatron.model.embedding import Rotary
from tests.model.mixers.attention_models import LONGROPE, MLA, YARN, attention
from tests.support.harness import ROOT, column, read_metrics, run_script, train, write_config
from tests.support.probes import LLAMA

WIDTH, LONGEST = 16, 96
FACTORS = st.lists(st.floats(1, 8), min_size=WIDTH // 2, max_size=WIDTH // 2)
COMMON = {"factor": st.sampled_from([1.0, 2.5, 40.0])}
ORIGINAL = COMMON | {"original_max_position_embeddings": st.sampled_from([4, 48, 4096])}
AMPLITUDE = {"attention_factor": st.floats(0.5, 2)}
SCALINGS = st.one_of(
    st.fixed_dictionaries({"rope_type": st.just("linear")} | COMMON),
    st.fixed_dictionaries(
        {"rope_type": st.just("longrope"), "short_factor": FACTORS, "long_factor": FACTORS}
        | ORIGINAL,
        optional=AMPLITUDE,
    ),
    st.fixed_dictionaries(
        {"rope_type": st.just("yarn")} | ORIGINAL,
        optional=AMPLITUDE
        | dict.fromkeys(("mscale", "mscale_all_dim"), st.sampled_from([0.0, 0.707, 1.0]))
        | {
            "beta_fast": st.floats(2, 64),
            "beta_slow": st.floats(0.01, 2),
            "truncate": st.booleans(),
        },
    ),
)


def angles(scaling, context, width=WIDTH, base=500.0):
    return Rotary(RotarySettings(width, base, RopeScaling(**scaling)), LONGEST).angles(context)


@settings(max_examples=100)
@given(scaling=SCALINGS, length=st.sampled_from([48, 49, LONGEST]))
def test_the_angles_are_those_of_transformers(scaling, length):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    config = llama.LlamaConfig(
        head_dim=WIDTH,
        max_position_embeddings=LONGEST,
        rope_parameters=scaling | {"rope_theta": 500.0},
    )
    theirs = llama.LlamaRotaryEmbedding(config)(torch.zeros(1), torch.arange(length)[None])
    ours = angles(scaling, Context(torch.zeros(1, length)))
    for found, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(found[:, :, 0], expected[..., : WIDTH // 2], atol=1e-4, rtol=0)


def test_longrope_goes_by_each_documents_length():
    lengths = (5, 13, 12)
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    together, _ = angles(LONGROPE, Context(positions, documents=positions), 4)
    alone = [angles(LONGROPE, Context(torch.zeros(1, length)), 4)[0] for length in lengths]
    assert torch.equal(together, torch.cat(alone, 1))
    assert not torch.equal(alone[1][:, :12], alone[2])


@pytest.mark.parametrize(
    ("model", "longer"),
    [
        (MLA | {"rope_scaling": None}, {"rope_scaling": MLA["rope_scaling"]}),
        (LLAMA, {"mixer": [attention(window=15), attention(rotary={"scaling": YARN})]}),
    ],
)
def test_only_fine_tuning_may_extend_the_context(tiny, tmp_path, model, longer):
    values = tiny | model | {"train_iters": 2, "eval_iters": 0, "save": str(tmp_path / "short")}
    train(values)
    values |= longer | {"max_position_embeddings": 64, "load": values["save"]}
    values |= {"save": str(tmp_path / "long"), "log_dir": str(tmp_path / "long_logs")}
    with pytest.raises(UserError, match="rope_scaling is"):
        train(values)
    assert column(train(values | {"finetune": True}), "tokens") == [8 * 64, 2 * 8 * 64]


@pytest.mark.slow
def test_the_manuals_recipe(corpus, tmp_path):
    manual = (ROOT / "docs/reference/attention.md").read_text()
    (tmp_path / "longer.yml").write_text(
        re.findall(r"(# longer.yml\n.*?)```", manual, re.DOTALL)[0]
    )
    shutil.copy(ROOT / "configs/laptop.yml", tmp_path)
    write_config(tmp_path / "local.yml", corpus | {"save": "checkpoints", "log_dir": "logs"})
    quick = ["--set", "compile=false", "train_batch_size=4", "eval_iters=0", "log_interval=1"]
    for files, steps in ((["laptop.yml"], 40), (["laptop.yml", "longer.yml"], 2)):
        command = ["train", *files, "local.yml", *quick, f"train_iters={steps}"]
        done = run_script("deepy.py", *command, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    short, long = (read_metrics(tmp_path / name) for name in ("logs", "logs-512"))
    assert column(long, "tokens")[0] == 4 * 512
    first, *_, last = column(short, "loss")
    assert column(long, "loss")[0] < (first + last) / 2
