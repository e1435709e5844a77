"""Which features of a config cannot be combined.

Each component lists the features that it supports, and one check compares those lists with the
config. The tables here are only about engines and devices against layouts.
"""

from megatron.config.precision import PrecisionConfig, short_name
from megatron.config.registry import Feature
from megatron.config.schema import Sections
from megatron.config.section import require

_Limits = dict[str, tuple[object, str]]
"""Settings by name, each with whether the config has it, and its remedy if there is one."""
_CHANGING = "each new tensor shape would need a compilation"


def check_limits(config: Sections) -> None:
    require(
        not config.precision.xla_autocast or config.precision.compute == "bf16",
        "xla_autocast needs precision: bf16",
    )
    require(
        not (config.reporting.log_gradient_noise_scale and config.task.objective.reads_examples),
        f"log_gradient_noise_scale does not work with {config.task.objective.label}, which "
        "trains on packed examples. Remove log_gradient_noise_scale.",
    )
    if config.optim.qk_clip:
        _check_qk_clip(config)
    for feature, key in features_in_use(config).items():
        limits = _ENGINE_LIMITS[feature](config) if feature in _ENGINE_LIMITS else {}
        clashes = [f"{name} ({why})" if why else name for name, (on, why) in limits.items() if on]
        clashes += _unsupported(config, feature)
        advice = "" if all(c.endswith(")") for c in clashes) else " Remove one or the other."
        require(not clashes, f"{key} does not work with {', '.join(clashes)}.{advice}")


def features_in_use(config: Sections) -> dict[Feature, str]:
    """The features that a config switches on, each with the key that does so."""
    parallel = config.parallel
    features: dict[Feature, tuple[object, str]] = {
        "xla": (parallel.device == "xla", "device: xla"),
        "neuron": (parallel.device == "neuron", "device: neuron"),
        "offload": (parallel.zero_optimization.offloads, "the offload in zero_optimization"),
        "deepspeed": (parallel.engine == "deepspeed", "engine: deepspeed"),
        "cuda_graphs": (parallel.cuda_graphs, "cuda_graphs"),
        "tensor": (parallel.tensor > 1, "model_parallel_size"),
        "sequence": (parallel.tensor > 1 and parallel.sequence_parallel, "sequence_parallel"),
        "pipeline": (parallel.pipe > 1, "pipe_parallel_size"),
        "context": (parallel.context_parallel_size > 1, "context_parallel_size"),
        "expert": (parallel.expert_parallel_size > 1, "expert_parallel_size"),
        "fp8": (config.precision.fp8, "FP8"),
        "lora": (config.lora.lora_rank, "lora_rank"),
        "documents": (config.data.document_masking, "document_masking"),
    }
    if (objective := config.task.objective).reads_examples:
        features["documents"] = (True, f"{objective.label}, which packs examples,")
    return {feature: key for feature, (is_on, key) in features.items() if is_on}


def _unsupported(config: Sections, feature: Feature) -> list[str]:
    """The components that do not work with a feature, each with its remedy."""
    clashes = []
    for spec in config.components():
        if not spec.works_with(feature):
            claim = f'remove one, or make it work and add "{feature}" to its supports'
            remedy = spec.remedies.get(feature) or ("" if spec.is_built_in() else claim)
            clashes.append(f"{spec.label} ({remedy})" if remedy else spec.label)
    return list(dict.fromkeys(clashes))


def _check_qk_clip(config: Sections) -> None:
    require(config.model.attention_layers, "qk_clip needs a layer with attention. Remove it.")
    require(
        not config.model.has_qk_norm,
        "qk_clip does not work with a QK norm, which undoes the rescaling. Remove one of them.",
    )
    require(
        not config.lora.lora_rank,
        "qk_clip does not work with lora_rank, which freezes the weights that it rescales.",
    )


def _xla_limits(config: Sections) -> _Limits:
    parallel, precision = config.parallel, config.precision
    zero = parallel.zero_optimization
    return {
        "engine: deepspeed": (parallel.engine == "deepspeed", "remove it"),
        f"zero_optimization at stage {zero.stage}": (zero.stage > 1, "use stage 1"),
        "the offload in zero_optimization": (zero.offloads, "remove it"),
        "fp16": (precision.compute == "fp16", f"train in bf16 with {_bf16_override(precision)}"),
        "FP8": (precision.fp8, "use precision: bf16"),
        "context_parallel_size": (parallel.context_parallel_size > 1, "use sequence_parallel"),
        f"pipeline_schedule {parallel.pipeline_schedule}": (
            parallel.stages.splits_backward,
            "use 1f1b, gpipe or interleaved",
        ),
        "selective_recompute": (
            parallel.selective_recompute and not parallel.checkpoint_activations,
            "use checkpoint_activations",
        ),
        "checkpoint_in_cpu": (parallel.checkpoint_in_cpu, "remove it"),
        "cuda_graphs": (parallel.cuda_graphs, "remove it"),
        "curriculum_learning": (config.training.curriculum_learning.enabled, _CHANGING),
        "eval_tasks": (config.inference.eval_tasks, f"{_CHANGING}; run eval.py on a checkpoint"),
    }


def _neuron_limits(config: Sections) -> _Limits:
    return {
        "engine: deepspeed": (config.parallel.engine == "deepspeed", "remove it"),
        "FP8": (config.precision.fp8, "use precision: bf16"),
    }


def _deepspeed_limits(config: Sections) -> _Limits:
    parallel, zero = config.parallel, config.parallel.zero_optimization
    return _model_parallelism(config) | {
        "zero_optimization at stage 0": (zero.stage == 0, ""),
        "log_gradient_noise_scale": (
            config.reporting.log_gradient_noise_scale,
            "DeepSpeed keeps the gradients of its extra passes; use engine: torch",
        ),
        "zero_shard_size": (parallel.zero_shard_size, ""),
        "an offload ratio": (getattr(zero.offload_optimizer, "ratio", 1) != 1, ""),
        "fp16": (config.precision.compute == "fp16", ""),
        "cuda_graphs": (parallel.cuda_graphs, ""),
    }


def _cuda_graph_limits(config: Sections) -> _Limits:
    """The settings that make the host decide something anew for every micro-batch."""
    return _model_parallelism(config) | {
        "zero_optimization at stage 2 or 3": (config.parallel.zero_optimization.stage > 1, ""),
        "hidden_dropout": (config.model.hidden_dropout, ""),
        "attention_dropout": (config.model.attention_dropout, ""),
        "document_masking": (config.data.document_masking, ""),
        "checkpoint_in_cpu": (config.parallel.checkpoint_in_cpu, ""),
    }


def _model_parallelism(config: Sections) -> _Limits:
    axes = ("tensor", "pipeline", "context", "expert")
    return {key: (feature in axes, "") for feature, key in features_in_use(config).items()}


def _bf16_override(precision: PrecisionConfig) -> str:
    dtypes = {
        "data_types": precision.data_types.grad_accum_dtype,
        "communication_data_type": precision.communication_data_type,
    }
    in_fp16 = [key for key, name in dtypes.items() if name and short_name(name) == "fp16"]
    return "--set precision=bf16" + "".join(f" {key}=null" for key in ["fp16", *in_fp16])


_ENGINE_LIMITS = {
    "xla": _xla_limits,
    "neuron": _neuron_limits,
    "deepspeed": _deepspeed_limits,
    "cuda_graphs": _cuda_graph_limits,
}
