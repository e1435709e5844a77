"""Every format, model variant and optimizer layout comes back as the tensors that went in."""

import io
import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from megatron.checkpoint import Counters, check_same_model, config_with, open_checkpoint
from megatron.checkpoint.neox import pickles
from megatron.checkpoint.neox.checkpoint import NeoxCheckpoint
from megatron.config import Settings
from megatron.errors import UserError
from megatron.model.mixers.attention.sparse_layout import SparsePattern
from megatron.mpu.sharding import whole
from megatron.optim import LossScaleState
from tests.checkpoint.neox.writer import BATCH, SKIPPED, STEP, VOCAB, NeoxRun
from tests.support.harness import column, train

TIED = {"no_weight_tying": False}
LLAMA = {"norm": "rmsnorm", "activation": "swiglu", "num_kv_heads": 2, "intermediate_size": 30}
PARALLEL = {"gpt_j_residual": True}
IGNORED = {
    "attention.rotary_emb.inv_freq": [torch.ones(1)] * 2,
    "attention.alibi_embed.slopes": [torch.ones(3)] * 2,
    "mlp._extra_state": [io.BytesIO(b"fp8")] * 2,
}
VARIANTS = {
    "sequential": {"tp": 3, "pp": 0, "state": "plain"},
    "tied stages": {"keys": TIED, "tp": 2, "pp": 3, "state": "plain"},
    "tied sequential": {"keys": TIED, "pp": 0, "state": "zero", "dp": 5},
    "no decay": {"pp": 2, "state": "plain", "groups": 1},
    "gqa and gates": {"keys": LLAMA, "tp": 2, "state": "zero", "dp": 7},
    "old gated names": {"keys": LLAMA, "tp": 2, "pp": 2, "names": "old", "state": "plain"},
    "old names": {"keys": PARALLEL, "tp": 2, "names": "old", "state": "plain", "buffers": IGNORED},
    "transformer engine": {"tp": 2, "names": "te", "state": "zero", "buffers": IGNORED},
    "one norm": {"keys": PARALLEL | {"gpt_j_tied": True}, "tp": 3, "pp": 2, "state": "plain"},
    "experts": {
        "keys": {"moe_num_experts": 4, "moe_expert_interval": 2, "intermediate_size": 10},
        "tp": 2,
        "pp": 2,
        "state": "zero",
    },
    "rpe": {"keys": {"pos_emb": "rpe"}, "tp": 2, "pp": 2, "state": "plain"},
    "qk norm": {"keys": {"use_qk_layernorm": True}, "tp": 2, "state": "plain"},
    "scalenorm": {
        "keys": {"use_qk_layernorm": True, "norm": "scalenorm"},
        "tp": 2,
        "state": "plain",
    },
    "no gains": {"keys": TIED | {"norm": "non_parametric_layernorm"}, "pp": 2, "state": "plain"},
    "fp16": {"keys": TIED, "tp": 2, "pp": 2, "state": "fp16", "dtype": torch.float16},
    "fp16 unfused": {"pp": 2, "state": "fp16_unfused", "dtype": torch.float16},
    "zero 3d": {"keys": TIED, "tp": 2, "pp": 2, "dp": 7, "state": "zero", "dtype": torch.float16},
    "bf16": {"keys": PARALLEL, "tp": 2, "pp": 2, "dp": 5, "state": "bf16", "dtype": torch.bfloat16},
}


def opened(folder, keys):
    """The checkpoint, and the model that a run with these keys would have."""
    checkpoint = NeoxCheckpoint(folder)
    config = config_with(Settings().updated(keys, "the test"), checkpoint)
    check_same_model(config, checkpoint, VOCAB, weights_only=False)
    return checkpoint, config.model


@pytest.mark.parametrize("variant", VARIANTS)
def test_any_block_of_any_tensor_comes_back(tmp_path, variant):
    run = NeoxRun(**VARIANTS[variant])
    checkpoint, model = opened(run.write(tmp_path), {})
    assert checkpoint.progress.optimizer_steps == STEP - SKIPPED
    weights, state = checkpoint.tensors(model), checkpoint.tensors_with_optimizer(model)
    assert state.shapes == {name: values.shape for name, values in run.truth.items()}
    draw = random.Random(0)
    for name, values in run.truth.items():
        part = tuple(slice(*sorted(draw.sample(range(side + 1), 2))) for side in values.shape)
        for box in (whole(values.shape), part):
            torch.testing.assert_close(state.read(name, box), values[box], rtol=1e-6, atol=0)
            if ":" not in name:
                torch.testing.assert_close(weights.read(name, box), values[box].to(run.dtype))


@pytest.mark.parametrize(("state", "hysteresis"), [("zero", 2), ("fp16", 1)])
def test_counters_and_loss_scale(tmp_path, state, hysteresis):
    progress = NeoxCheckpoint(NeoxRun(state=state).write(tmp_path)).progress
    samples = STEP * BATCH
    assert progress.counters == Counters(
        step=STEP, samples=samples, tokens=samples * 16, updates=STEP - SKIPPED
    )
    assert progress.loss_scale == LossScaleState(512, clean_steps=3, hysteresis=hysteresis)


def test_tokens_follow_the_curriculum(tmp_path):
    schedule = {"difficulty": [4, 16], "max_step": [5]}
    curriculum = {"enabled": True, "schedule_type": "fixed_discrete", "schedule_config": schedule}
    folder = NeoxRun({"curriculum_learning": curriculum}).write(tmp_path)
    assert NeoxCheckpoint(folder).progress.counters.tokens == BATCH * (5 * 4 + 2 * 16)


@pytest.mark.parametrize(
    ("changes", "clipping", "factor"),
    [({}, 0, 4), ({}, 0.5, 1), ({"pp": 0}, 0, 1), ({"ds_version": "0.12.4+02e2ebf"}, 0, 1)],
)
def test_moments_of_summed_gradients_are_scaled_back(tmp_path, changes, clipping, factor):
    ds_config = {"gradient_accumulation_steps": 4} | {"gradient_clipping": clipping}
    run = NeoxRun(state="plain", ds_config=ds_config, **changes)
    checkpoint, model = opened(run.write(tmp_path), {})
    state = checkpoint.tensors_with_optimizer(model)
    for suffix, divisor in {"": 1, ":exp_avg": factor, ":exp_avg_sq": factor**2}.items():
        name = f"head.weight{suffix}"
        for _ in range(2):  # the first read must not have changed the mapping
            assert torch.equal(state.read(name, whole((VOCAB, 12))), run.truth[name] / divisor)


def test_training_resumes_from_master_weights_and_finetuning_from_the_model(tiny, tmp_path):
    run = NeoxRun(**VARIANTS["zero 3d"])
    values = tiny | run.keys | {"load": str(run.write(tmp_path)), "eval_iters": 0}
    values |= {"optimizer": {"type": "Adam", "params": {"lr": 0}}, "override_lr_scheduler": True}
    name = "block1.mlp.linear2.weight"
    for finetune, expected in [(False, run.truth[name]), (True, run.truth[name].half().float())]:
        save = tmp_path / f"saved-{finetune}"
        metrics = train(values | {"finetune": finetune, "save": str(save), "log_dir": str(save)})
        assert column(metrics, "step")[0] == (1 if finetune else STEP + 1)
        saved = open_checkpoint(str(save)).tensors(run.model)
        assert torch.equal(saved.read(name, whole(expected.shape)), expected)


def test_a_converted_model_without_metadata_is_weights_alone(tmp_path):
    run = NeoxRun(pp=0, tp=2)
    folder = run.write(tmp_path)
    for path in folder.glob("mp_rank_*"):
        torch.save({"module": torch.load(path, weights_only=False)["module"]}, path)
    checkpoint, _ = opened(folder, run.keys)
    assert checkpoint.progress is None and checkpoint.vocab_size == VOCAB


def test_the_weights_dictate_norm_biases_and_qk_groups(tmp_path):
    no_biases = {"use_bias_in_norms": False}
    run = NeoxRun({"use_qk_layernorm": True}, tp=3, stored_keys=no_biases)
    _, model = opened(run.write(tmp_path), run.keys | no_biases)
    assert model.norm_bias and model.qk_layernorm_groups == 3


def test_random_sparse_blocks_are_kept(tmp_path):
    rows, columns = np.indices((8, 8))
    layout = np.tile((abs(rows - columns) <= 1) | (columns == 0), (6, 1, 1))
    layout[np.arange(6), 7, np.arange(6)] = True
    shards = torch.from_numpy(layout).long().chunk(2)
    keys = {"attention_config": [[["bigbird"], 3]], "sparsity_config": {"block": 2}}
    run = NeoxRun(keys, tp=2, buffers={"attention.sparse_attn.master_layout": shards})
    folder = run.write(tmp_path)
    checkpoint, model = opened(folder, run.keys)
    json.dumps(checkpoint.inherited(model))  # it goes into our manifests
    pattern = SparsePattern("bigbird", model.sparsity_config, 16, 16, 1234, 2, range(6))
    assert np.array_equal(pattern.layout(), np.tril(layout))
    with pytest.raises(UserError, match="another sparse pattern"):
        opened(folder, run.keys | {"sparsity_config": {"block": 2, "num_global_blocks": 2}})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rms_norm_epsilon": 1e-6}, "rms_norm_epsilon is 1e-06, but 1e-08 there"),
        ({"num_layers": 4}, "num_layers is 4, but 3 there"),
        ({"intermediate_size": 90}, "Write mlp_width: 10, or intermediate_size: 30."),
    ],
)
def test_a_contradicting_key_is_named(tmp_path, change, message):
    run = NeoxRun(LLAMA)
    with pytest.raises(UserError, match=re.escape(message)):
        opened(run.write(tmp_path), run.keys | change)


def test_the_config_chooses_the_form_of_gelu(tmp_path):
    run = NeoxRun({"bias_gelu_fusion": True})
    folder = run.write(tmp_path)
    assert opened(folder, {})[1].activation_function == "gelu_tanh"
    assert opened(folder, run.keys | {"bias_gelu_fusion": False})[1].activation_function == "gelu"


@pytest.mark.parametrize(
    "stored_keys", [{"num_attention_heads": 3}, {"use_bias_in_mlp": False}, {"norm": "a fork's"}]
)
def test_config_files_that_do_not_fit_the_weights_are_set_aside(tmp_path, stored_keys):
    run = NeoxRun({"train_iters": 9}, stored_keys=stored_keys)
    checkpoint, _ = opened(run.write(tmp_path), run.keys)
    assert checkpoint.settings == {"train_iters": 9}
    with pytest.raises(UserError, match="num_attention_heads is 3, but 6 there"):
        opened(run.folder, run.keys | {"num_attention_heads": 3})


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs Linux's /proc")
def test_pages_that_were_read_do_not_pile_up(tmp_path, monkeypatch):
    monkeypatch.setattr(pickles, "MAX_MAPPED_BYTES", 2**22)
    run = NeoxRun({"num_layers": 8, "hidden_size": 192}, pp=0, state="plain")
    checkpoint, model = opened(run.write(tmp_path), {})

    def resident_bytes():
        pattern = re.escape(str(run.folder)) + r".*?\nRss: +(\d+)"
        return 1024 * sum(map(int, re.findall(pattern, Path("/proc/self/smaps").read_text(), re.S)))

    state, peak = checkpoint.tensors_with_optimizer(model), 0
    for name, shape in state.shapes.items():
        state.read(name, whole(shape))
        if name.endswith("linear2.weight"):
            peak = max(peak, resident_bytes())
    assert 0 < peak < sum(values.nbytes for values in run.truth.values()) / 4
