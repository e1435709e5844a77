"""The cases of the end-to-end matrix: what each trains, and how it differs from a plain run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Keys = dict[str, Any]

STEPS = 6
BASE: Keys = {
    "num_layers": 4,
    "hidden_size": 128,
    "num_attention_heads": 4,
    "num_kv_heads": 2,
    "mlp_width": 256,
    "max_position_embeddings": 128,
    "pos_emb": "rotary",
    "norm": "rmsnorm",
    "activation": "swiglu",
    "use_bias_in_attn_linear": False,
    "use_bias_in_mlp": False,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3}},
    "warmup": 0,
    "train_iters": STEPS,
    "train_batch_size": 8,
    "train_micro_batch_size_per_gpu": 2,
    "eval_interval": STEPS,
    "eval_iters": 1,
    "log_interval": 1,
    "save": "checkpoints",
    "log_dir": "logs",
    "max_restarts": 0,
    "compile": True,  # as on a GPU, also where a short run on a CPU would not be
}
PLAIN: Keys = {"precision": "fp32", "compile": False}
"""With `device: cpu` and one rank, these make the run that a case is compared with."""


@dataclass(frozen=True)
class Case:
    model: Keys = field(default_factory=dict)
    """Keys that change the maths. The plain run has them too."""
    setting: Keys = field(default_factory=dict)
    """Keys that change only speed and rounding. Without any, a case is compiled and in bf16."""
    ranks: int = 1
    resumed_with: Keys | None = None
    """Stop halfway, and carry on with these keys added."""
    checks: tuple[str, ...] = ()
    """Functions of `matrix_checks.py` to run on the trained model."""
    under_torchrun: bool = False
    package: str | None = None
    """An optional package, without which the case is skipped."""
    family: str | None = None
    """A Hugging Face family, whose smallest size takes the place of the model in `BASE`."""


def _optimizer(name: str, lr: float = 1e-3) -> Keys:
    return {"optimizer": {"type": name, "params": {"lr": lr}}}


def _zero(stage: int, **more: Any) -> Keys:
    return {"zero_optimization": {"stage": stage, **more}}


def _pipeline(schedule: str) -> Keys:
    return {"pipe_parallel_size": 2, "pipeline_schedule": schedule}


_EAGER: Keys = {"compile": False}
_FP8: Keys = {"precision": "fp8"}
_TENSOR: Keys = {"model_parallel_size": 2}
_SEQUENCE: Keys = _TENSOR | {"sequence_parallel": True}
_3D = _SEQUENCE | _pipeline("1f1b") | _zero(1)
_FSDP_ZERO_2 = _zero(2) | {"zero_reduce_once": False}
_DOCUMENTS: Keys = {"document_masking": True}
_EXPERTS: Keys = {
    "moe_num_experts": 4,
    "moe_top_k": 2,
    "moe_router_type": "topk",
    "moe_gated_experts": True,
    "moe_normalize_top_k": True,
    "moe_aux_loss_coeff": 0.01,
}
_CLASSIFIER: Keys = {"task": "classification"}
_SLOW_ADAMW: Keys = {"type": "AdamW", "params": {"lr": 1e-4}}
_DPO: Keys = {"task": "dpo", "dpo_lm_loss_coeff": 0.1}
# By their files, since importing them needs PyTorch, which `gpu.py` has yet to make importable.
_FAMILY_FILES = Path(__file__).parents[1] / "megatron/checkpoint/huggingface/families"
_FAMILIES = sorted(path.stem for path in _FAMILY_FILES.glob("[a-z]*.py"))
_MUON = _optimizer("Muon")
_MUP: Keys = _MUON | {
    "use_mup": True,
    "mup_base_hidden_size": 64,
    "mup_base_num_layers": 2,
    "param_groups": [{"names": "block0.*", "frozen": True}],
}
_QK_CLIP: Keys = _MUON | {"qk_clip": 0.1}  # below the initial logits, so that heads are clipped
_MTP: Keys = {"mtp_num_layers": 2, "logit_multiplier": 2.0, "logit_soft_cap": 5.0}
# `matrix.py` names the teacher: the plain run of `BASE`.
_DISTILL: Keys = {"task": "distill", "distill_temperature": 2.0}
_STORED: Keys = {"task": "distill", "teacher_log_probs": "log_probs", "teacher_top_k": 16}
_RECURRENT: Keys = _DOCUMENTS | {
    "mixer": [
        {"type": "gated_deltanet", "num_heads": 4, "num_key_heads": 2, "head_dim": 32},
        {"type": "mamba2", "head_dim": 32, "state_size": 32},
        {"type": "kda", "num_heads": 4, "head_dim": 32},
        "attention",
    ]
}
_CONTEXT: Keys = {"context_parallel_size": 2}

# The most telling come first, since time may run out. Parallel axes run in fp32 as well as on the
# tuned path, because bf16's rounding could hide a small error.
CASES = {
    "bf16": Case(checks=("generate", "export")),
    "fp32": Case(setting={"precision": "fp32"}),
    "3d": Case(setting=_3D, ranks=8),
    "resume": Case(setting=PLAIN, resumed_with={}),
    "resume-other-layout": Case(
        setting=PLAIN | _TENSOR, ranks=2, resumed_with={"model_parallel_size": 1} | _zero(1)
    ),
    "fp16": Case(setting={"precision": "fp16", "fp16": {"initial_scale_power": 8}}),
    "fp8": Case(setting=_FP8),
    "eager": Case(setting=_EAGER, checks=("doctor", "verify")),
    "deterministic": Case(setting={"deterministic": True}),
    "cuda-graphs": Case(setting={"cuda_graphs": True}),
    "documents": Case(_DOCUMENTS),
    "window": Case({"sliding_window_width": 32}, checks=("generate",)),
    "sparse": Case({"attention_config": [[["local", "bigbird"], "all"]]}),
    "alibi-dropout": Case({"pos_emb": "alibi", "hidden_dropout": 0.1}),
    "experts": Case(_EXPERTS, checks=("generate", "export")),
    "experts-fp8": Case(_EXPERTS, _FP8),
    "muon": Case(_MUON),
    "mup-muon-frozen": Case(_MUP, checks=("generate", "export")),
    "qk-clip": Case(_QK_CLIP),
    "mtp": Case(_MTP, resumed_with={}, checks=("generate",)),
    "adam-8bit": Case(_optimizer("Adam8bit"), _EAGER),
    "lion": Case(_optimizer("Lion", 1e-4), _EAGER),
    "sgd": Case(_optimizer("SGD", 0.1), _EAGER),
    "classification": Case(_CLASSIFIER, checks=("predict",)),
    "embedding": Case({"task": "embedding"}, checks=("predict",)),
    "dpo": Case(_DPO, resumed_with={}),
    "kto": Case({"task": "kto"}, resumed_with={}),
    # At the usual rate its gradient grows twentyfold in five steps, and bf16's rounding with it.
    "reward": Case({"task": "reward", "optimizer": _SLOW_ADAMW}, checks=("predict",)),
    "distill": Case(_DISTILL, checks=("generate", "export")),
    "distill-stored": Case(_STORED, resumed_with={"teacher": None}),
    "lora": Case({"lora_rank": 8, "finetune": True}, checks=("generate",)),
    "activation-checkpointing": Case(setting={"checkpoint_activations": True}),
    "selective-recompute": Case(setting={"selective_recompute": True}),
    "torchrun": Case(setting=PLAIN, ranks=2, under_torchrun=True),
    "zero-0": Case(setting=PLAIN, ranks=2),
    "zero-1": Case(setting=PLAIN | _zero(1), ranks=2),
    "zero-2": Case(setting=PLAIN | _zero(2), ranks=2),
    "zero-2-fsdp": Case(setting=PLAIN | _FSDP_ZERO_2, ranks=2),
    "zero-3": Case(setting=_zero(3), ranks=2),
    "hybrid-sharding": Case(setting=PLAIN | _zero(3) | {"zero_shard_size": 2}, ranks=4),
    "offload": Case(setting=PLAIN | _zero(3, offload_optimizer={"device": "cpu"}), ranks=2),
    "tensor": Case(setting=PLAIN | _TENSOR, ranks=2),
    "sequence": Case(setting=PLAIN | _SEQUENCE, ranks=2),
    "sequence-fp8": Case(setting=_FP8 | _SEQUENCE, ranks=2),
    "context": Case(_DOCUMENTS, PLAIN | _CONTEXT, ranks=2),
    "recurrent-context": Case(_RECURRENT, PLAIN | _CONTEXT, ranks=2),
    "recurrent-context-bf16": Case(_RECURRENT, _CONTEXT, ranks=2),
    "expert-parallel": Case(_EXPERTS, PLAIN | {"expert_parallel_size": 2}, ranks=2),
    "expert-parallel-bf16": Case(_EXPERTS, {"expert_parallel_size": 2}, ranks=2),
    **{
        schedule: Case(setting=PLAIN | _pipeline(schedule), ranks=2)
        for schedule in ("gpipe", "1f1b", "interleaved", "zero_bubble", "dualpipev")
    },
    "zbv": Case(setting=_pipeline("zbv"), ranks=2),
    "muon-zero-2": Case(_MUON, _EAGER | _FSDP_ZERO_2, ranks=2),
    "qk-clip-tensor": Case(_QK_CLIP, PLAIN | _TENSOR, ranks=2),
    "mtp-pipeline": Case(_MTP, PLAIN | _pipeline("1f1b"), ranks=2),
    "distill-zero-3": Case(_DISTILL, PLAIN | _zero(3), ranks=2),
    "distill-stored-sequence": Case(_STORED, PLAIN | _SEQUENCE, ranks=2),
    "dpo-sequence": Case(_DPO, PLAIN | _SEQUENCE, ranks=2),
    "kto-pipeline": Case({"task": "kto"}, PLAIN | _pipeline("1f1b"), ranks=2),
    "classification-zero-1": Case(_CLASSIFIER, PLAIN | _zero(1), ranks=2),
    **{
        f"deepspeed-{stage}": Case(
            setting=PLAIN | _zero(stage) | {"engine": "deepspeed"}, ranks=2, package="deepspeed"
        )
        for stage in (1, 3)
    },
    **{
        name: Case(checks=("generate", "export"), package="transformers", family=name)
        for name in _FAMILIES
    },
}
