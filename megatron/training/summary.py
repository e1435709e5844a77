"""A few lines that say what a config amounts to."""

from collections.abc import Iterator

from megatron import print_rank_0
from megatron.config import Batching, Config, Layout
from megatron.errors import UserError
from megatron.model import count_parameters
from megatron.tokenizer import build_tokenizer

_GPT2_TOKENS = 50257


def likely_vocab_size(config: Config) -> int:
    """For commands that need no tokenizer."""
    try:
        tokens = build_tokenizer(config.tokenizer).vocab_size
    except UserError:
        tokens = _GPT2_TOKENS
        print_rank_0(
            f"note: the tokenizer is not at hand, so GPT-2's {tokens:,} tokens are assumed"
        )
    return config.model.padded_vocab_size(tokens)


def describe(
    config: Config, vocab_size: int, layout: Layout, batching: Batching | None
) -> Iterator[str]:
    model, parallel = config.model, config.parallel
    yield (
        f"model: {count_parameters(config, vocab_size):,} parameters; {model.num_layers} layers, "
        f"hidden size {model.hidden_size}, {model.num_attention_heads} heads "
        f"({model.kv_heads} key/value), MLP width {model.ffn_width}, vocabulary {vocab_size:,}"
    )
    traits = [
        str(layout),
        parallel.sequence_parallel and layout.tensor > 1 and "sequence parallel",
        f"ZeRO {parallel.zero_optimization.stage}",
        parallel.checkpoint_activations and "activation checkpointing",
        config.precision.compute,
    ]
    yield f"layout: {', '.join(trait for trait in traits if trait)}"
    if batching:
        yield (
            f"batch: {batching.size} samples of {config.seq_length} tokens = {batching.micro} "
            f"micro-batch x {batching.accumulation} accumulation x {layout.data} data"
        )
    if idle := config.keys_without_effect():
        yield f"keys without effect here: {', '.join(idle)}"
