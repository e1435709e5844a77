"""The start-up lines that describe a config and a run."""

from collections import Counter
from collections.abc import Iterator

from megatron import print_rank_0
from megatron.checkpoint.huggingface import Architecture
from megatron.config import Batching, Config, Layout
from megatron.engines import ShardedModel
from megatron.errors import UserError
from megatron.model import count_parameters
from megatron.model.partition import stage_blocks
from megatron.model.size import count_active_parameters
from megatron.optim.groups import count_trained_parameters, describe_groups
from megatron.tokenizer import build_tokenizer
from megatron.training.run import Run

_GPT2_TOKENS = 50257


def likely_vocab_size(config: Config) -> int:
    """The padded vocabulary size. Without a tokenizer, that of `hf_config`, or else GPT-2's."""
    try:
        tokens = build_tokenizer(config.tokenizer).vocab_size
    except UserError:
        if config.checkpoint.hf_config:
            return Architecture.at(config.checkpoint.hf_config).vocab_size
        tokens = _GPT2_TOKENS
        print_rank_0(f"note: cannot load the tokenizer, so assuming GPT-2's {tokens:,} tokens")
    return config.model.padded_vocab_size(tokens)


def describe(
    config: Config, vocab_size: int, layout: Layout, batching: Batching | None
) -> Iterator[str]:
    model, parallel, lora = config.model, config.parallel, config.lora
    heads = f"{model.num_attention_heads} heads ({model.kv_heads} key/value), "
    yield (
        f"model: {count_parameters(config, vocab_size):,} parameters; {model.num_layers} layers, "
        f"hidden size {model.hidden_size},"
    )
    yield (
        f"       {heads * model.has_attention}MLP width {model.ffn_width}, "
        f"vocabulary {vocab_size:,}"
    )
    mixers = Counter(b.mixer.type for b in model.block_specs if b.mixer in b.branches)
    if mixers.keys() - {"attention"}:
        yield "mixers: " + ", ".join(f"{count} {name}" for name, count in mixers.items())
    if model.is_moe:
        gating = "gated, " * model.moe_gated_experts
        if model.gated and not gating:
            gating = f"not gated despite {model.activation} (moe_gated_experts: true gates them), "
        shared = f"shared width {model.moe_shared_width}, " * bool(model.moe_shared_width)
        yield (
            f"experts: {model.moe_top_k} of {model.moe_num_experts} per token, "
            f"{gating}width {model.expert_width}, {shared}in "
            f"{model.num_layers - len(model.dense_layers)} layers; "
            f"{count_active_parameters(config, vocab_size):,} active parameters"
        )
    if lora.lora_rank:
        yield (
            f"LoRA: rank {lora.lora_rank}, alpha {lora.alpha:g}, on "
            f"{', '.join(lora.targets(model))}; "
            f"{count_trained_parameters(config, vocab_size):,} parameters are trained"
        )
    if model.use_mup:
        yield f"muP: {model.width_ratio:g} x the base width, {model.depth_ratio:g} x the base depth"
    yield from describe_groups(config, vocab_size)
    traits = [
        str(layout),
        parallel.sequence_parallel and layout.tensor > 1 and "sequence parallel",
        f"ZeRO {parallel.zero_optimization.stage}",
        parallel.checkpoint_activations and "activation checkpointing",
        config.precision.compute,
    ]
    yield f"layout: {', '.join(trait for trait in traits if trait)}"
    if layout.pipe > 1:
        counts = ", ".join(str(len(blocks)) for blocks in stage_blocks(config, vocab_size))
        yield f"pipeline: {parallel.pipeline_schedule}; blocks in each stage: {counts}"
    if batching:
        length = "up to " * config.task.objective.reads_examples + str(config.seq_length)
        yield (
            f"batch: {batching.size} samples of {length} tokens = {batching.micro} "
            f"micro-batch x {batching.accumulation} accumulation x {layout.data} data"
        )
    if idle := config.keys_without_effect():
        yield f"keys without effect here: {', '.join(idle)}"


def opening_lines(run: Run, model: ShardedModel) -> Iterator[str]:
    stage = run.stage_at(run.start.counters.step + 1)
    present = run.config.updated(seq_length=stage.seq_length)
    yield from describe(present, run.vocab_size, run.layout, run.batching_of(stage))
    yield f"device: {model.description}"
    yield _schedule(run)
    yield from run.data.describe(run.data_plan)
    yield from run.start_point.describe(run.config, run.start)
    asked = run.config.training.gradient_accumulation_steps
    if asked not in (None, run.batching.accumulation):
        yield (
            f"gradient_accumulation_steps is {run.batching.accumulation} instead of {asked}, "
            f"to keep the global batch size at {run.batching.size}"
        )
    if not run.config.checkpoint.save:
        yield "warning: save is not set, so this run will write no checkpoint"
    is_compiled = model.compiled or model.device.type == "xla"
    if is_compiled and not run.follows_rollback and run.start.counters.step < run.train_iters:
        yield "compiling the model: the first step can take a few minutes"


def _schedule(run: Run) -> str:
    text = f"schedule: {run.train_iters:,} steps"
    if not run.config.task.objective.reads_examples:
        bound = "up to " * run.config.training.curriculum_learning.enabled
        text += f", {bound}{run.tokens:,} tokens"
    return text
