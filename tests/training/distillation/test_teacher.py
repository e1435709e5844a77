"""Distillation from a teacher that runs beside the student."""

import shutil
from functools import partial
from unittest import mock

import pytest
import torch

from megatron.config import Config, ModelConfig
from megatron.diagnostics import assembly
from megatron.engines import Batch, ShardedModel, TorchEngine
from megatron.errors import UserError
from megatron.fused_kernels.distillation_loss import SoftTargets, TeacherOutput, top_k
from megatron.mpu import ALONE, Mesh
from megatron.tokenizer import train_byte_level_bpe
from tests.checkpoint.neox.test_recorded_runs import enter  # noqa: F401
from tests.model.mixers.recurrent.test_layouts import DELTA, KDA, MAMBA
from tests.support.harness import column, read_metrics, run_ranks, run_script, train, write_config
from tests.support.probes import assemble, assert_same_step, blocks_of, first_steps, layout, start

MASKED = {"document_masking": True, "eod_mask_loss": True, "distill_temperature": 2.0}
EXPERTS = {"moe_num_experts": 4, "moe_top_k": 2, "moe_router_type": "topk"}
TWO_RANKS = [
    layout(data=2, zero=1),
    layout(data=2, zero=3, checkpoint_activations=True),
    layout(tensor=2),
    layout(tensor=2, sequence=True),
    layout(num_gpus=2, context_parallel_size=2),
    *(layout(pipe=2, pipeline_schedule=name) for name in ("1f1b", "interleaved", "zbv")),
]
FOUR_RANKS = [
    layout(data=2, pipe=2, zero=3, pipeline_schedule="interleaved"),
    layout(tensor=2, pipe=2, sequence=True, pipeline_schedule="dualpipev"),
    layout(tensor=2, zero=3, num_gpus=4, context_parallel_size=2),
]


def _step(values):
    engine, [batch] = start(values)
    engine.accumulate(batch)
    gradients = assemble([blocks_of(engine, lambda shard: shard.values.grad)])
    return gradients, float(engine.update().loss), batch.tokens[0], batch.labels[0]


@pytest.mark.parametrize("temperature", [pytest.param(1.0, marks=pytest.mark.slow), 2.0])
def test_loss_and_gradients_equal_trl(tiny, tmp_path, temperature):
    gkd = pytest.importorskip("trl.experimental.gkd")
    from transformers import LlamaConfig, LlamaForCausalLM

    models = {}
    for name, width in ("load", 32), ("teacher", 48):
        torch.manual_seed(width)
        sizes = {"hidden_size": width, "intermediate_size": 40, "num_attention_heads": 4}
        config = LlamaConfig(vocab_size=320, num_hidden_layers=2, initializer_range=0.2, **sizes)
        models[name] = LlamaForCausalLM(config)
        models[name].save_pretrained(tmp_path / name)
        shutil.copy(tiny["vocab_file"], tmp_path / name)
    values = {key: tiny[key] for key in ("data_path", "device", "compile", "optimizer")} | {
        **{name: str(tmp_path / name) for name in models},
        "task": "distill",
        "distill_weight": 1.0,
        "distill_temperature": temperature,
        "eod_mask_loss": True,
        "seq_length": 64,
        "train_batch_size": 16,
        "train_iters": 1,
    }
    [(gradients, loss, tokens, labels)] = run_ranks(1, _step, values)

    student, teacher = (model(tokens).logits for model in models.values())
    expected = temperature**2 * gkd.GKDTrainer.generalized_jsd_loss(
        student, teacher.detach(), labels, beta=0, temperature=temperature
    )
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    theirs = {name: weight.grad for name, weight in models["load"].named_parameters()}
    projections = [theirs[f"model.layers.0.self_attn.{name}_proj.weight"] for name in "qkv"]
    expected = {
        "head.weight": theirs["lm_head.weight"],
        "embedding.word_embeddings.weight": theirs["model.embed_tokens.weight"],
        "block0.attention.query_key_value.weight": torch.cat(projections),
        "block1.mlp.linear2.weight": theirs["model.layers.1.mlp.down_proj.weight"],
    }
    ours = {name: gradients[name] for name in expected}
    assert max(assembly.relative_errors(ours, expected).values()) < 1e-5
    assert assembly.total_norm(gradients) == pytest.approx(assembly.total_norm(theirs), rel=1e-5)


@pytest.mark.parametrize(
    "layouts",
    [
        TWO_RANKS,
        pytest.param(FOUR_RANKS, marks=pytest.mark.slow),
        pytest.param([layout(data=2, zero=3, engine="deepspeed")], marks=pytest.mark.slow),
    ],
)
def test_every_layout_equals_one_process(student, layouts):
    if "engine" in layouts[0]:
        pytest.importorskip("deepspeed")
    values = student | MASKED | {"make_vocab_size_divisible_by": 128, "mtp_num_layers": 1}
    [expected] = first_steps([values])
    for actual in first_steps([values | each for each in layouts]):
        assert_same_step(actual, expected)


def _teacher_values_held(configs):
    return [sum(s.values.numel() for s in start(v)[0].model.teacher.model.shards) for v in configs]


@pytest.mark.slow
def test_a_teacher_of_experts_is_sharded(student, train_teacher):
    values = student | {"teacher": train_teacher(**EXPERTS)}
    layouts = [
        layout(data=2, teacher_settings={"expert_parallel_size": 2}),
        layout(data=2, teacher_settings={"zero_optimization": {"stage": 3}}),
        layout(data=2, zero=3),
        layout(tensor=2),
        layout(pipe=2),
    ]
    configs = [values | each for each in layouts]
    [expected] = first_steps([values])
    for actual in first_steps(configs):
        assert_same_step(actual, expected)
    whole, *shares = run_ranks(2, _teacher_values_held, [values | layout(data=2), *configs])[0]
    assert all(share < 0.8 * whole for share in shares)


def test_a_run_resumes_exactly_and_only_with_its_teacher(student, train_teacher, tmp_path):
    whole = train(student)
    saved = student | {"save": str(tmp_path / "run"), "log_dir": str(tmp_path / "resumed")}
    train(saved | {"exit_interval": 2})
    with pytest.raises(UserError, match="other weights than the teacher that this run began"):
        train(saved | {"teacher": train_teacher(train_iters=2)})
    resumed = train(saved | {"teacher": str(shutil.copytree(saved["teacher"], tmp_path / "moved"))})
    for key in ("loss", "kl", "cross_entropy", "valid_loss"):
        assert column(resumed, key) == column(whole, key) != []
    assert column(whole, "valid_loss") == column(whole, "valid_cross_entropy")
    assert not column(whole, "valid_kl")


def test_a_neox_checkpoint_teaches_itself_nothing(enter):  # noqa: F811
    values = enter("tp2-pp2", "step10") | layout(train_micro_batch_size_per_gpu=2)
    values |= {"task": "distill", "teacher": "step10", "finetune": True, "train_iters": 1}
    [kl] = column(train(values | {"save": None, "eval_iters": 0}), "kl")
    [other_kl] = column(train(values | {"save": None, "eval_iters": 0, "teacher": "step0"}), "kl")
    assert abs(kl) < 1e-6 < 1e-3 < other_kl


def test_a_hybrid_under_mup_teaches_itself_nothing(student, train_teacher):
    keys = {"mixer": [DELTA, MAMBA, "attention", KDA], "mtp_num_layers": 1, "train_iters": 2}
    keys |= {"use_mup": True, "mup_base_hidden_size": 16, "mup_base_num_layers": 2}
    keys |= EXPERTS | {"moe_balancing_bias": True, "moe_balancing_rate": 0.1}
    folder = train_teacher(**keys)
    values = {key: value for key, value in student.items() if key not in ModelConfig.model_fields}
    values |= {"teacher": folder, "load": folder, "finetune": True, "document_masking": True}
    values |= layout(num_gpus=2, context_parallel_size=2, zero=3, train_iters=1, eval_iters=0)
    [kl] = column(train(values, 2), "kl")
    assert abs(kl) < 1e-6


def test_a_phase_that_is_too_long_for_the_teacher_is_refused_at_the_start(student):
    phases = {"data_phases": [{"step": 3, "seq_length": 64}], "max_position_embeddings": 64}
    with pytest.raises(UserError, match=r"teacher: .*seq_length \(64\) exceeds"):
        train(student | phases | {"seq_length": 16})


def _fake_step(config, device):
    """A step on each kind of soft targets, which stand in for a teacher's."""
    model = ShardedModel(config, 304, Mesh(), device, training=True)
    engine = TorchEngine(model, config.optim.schedule(10))
    empty = partial(torch.empty, device=device, dtype=torch.bfloat16)
    whole = TeacherOutput(empty(32, 48), empty(304, 48), 30.0, 301)
    for targets in whole, top_k(whole, 8, 1.0, ALONE, 304):

        def attach(batch, contexts, targets=targets):
            for context in contexts:
                context.soft_targets = partial(SoftTargets, targets, 1.0, 0.5)

        model.teacher, tokens = mock.Mock(attach=attach), torch.zeros(1, 2, 16, dtype=torch.long)
        engine.accumulate(Batch(tokens, tokens, [0]).to(device))
        assert engine.update().metrics["kl"].device.type == device.type


def _trace_fake_step(values, device_type):
    from tests.engines import test_fake_cuda

    with mock.patch.object(test_fake_cuda, "_step", _fake_step):
        return test_fake_cuda._trace([values], device_type)


def test_a_cuda_step_reads_no_value_and_reaches_the_kernels(student):
    pytest.importorskip("triton")
    values = student | {"precision": "bf16", "mtp_num_layers": 1, "logit_soft_cap": 30.0}
    [launches] = run_ranks(1, _trace_fake_step, values, "cuda" if torch.version.cuda else "meta")
    assert launches["statistics_kernel"] == launches["gradient_kernel"] == 2
    assert launches["loss_kernel"] == 2  # multi-token prediction's


@pytest.mark.slow
def test_the_commands_with_a_compiled_teacher_and_student(student, stored, tmp_path):
    more = {"compile": True, "num_layers": 1, "mtp_num_layers": 1, "bench_steps": 2}
    live = write_config(tmp_path / "live.yml", student | more)
    read = write_config(tmp_path / "read.yml", stored | more | {"log_dir": str(tmp_path / "read")})
    eager = ("--set", "compile=false")
    for command in [
        ("train.py", live),
        ("train.py", read),
        ("bench", read, *eager),
        ("verify", read, *eager, "model_parallel_size=2"),
        ("plan", live),
    ]:
        result = run_script("deepy.py", *command)
        assert result.returncode == 0, result.stderr
    eagerly = train(student | more | {"compile": False, "log_dir": str(tmp_path / "eager")})
    compiled = read_metrics(student["log_dir"])
    for key in ("loss", "mtp_loss"):
        assert column(compiled, key) == pytest.approx(column(eagerly, key), abs=1e-4)


def test_another_tokenizer_is_refused(student, tmp_path):
    train_byte_level_bpe(["quite another text, " * 9], 301).save(str(tmp_path / "other.json"))
    other = {"vocab_file": str(tmp_path / "other.json"), "data_source": "synthetic"}
    with pytest.raises(UserError, match=r"teacher: the tokenizer of .* is not the student's: id"):
        train(student | other | {"data_path": None})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": "lm"}, "teacher needs task: distill"),
        ({"teacher": None}, "task: distill needs teacher"),
        ({"teacher_top_k": 4}, "teacher_top_k needs teacher_log_probs"),
        ({"teacher_settings": {"lr": 1}}, "teacher_settings has lr"),
        ({"train_micro_batch_size_per_gpu": "auto"}, "does not count the memory of the teacher"),
        ({"cuda_graphs": True}, "cuda_graphs does not work with task: distill"),
    ],
)
def test_bad_keys_are_refused(student, changes, message):
    with pytest.raises(UserError, match=message):
        Config.from_values(student | changes)
