"""The nested settings of attention: each layer's type, sparse patterns and rotary scaling."""

import math
from collections.abc import Collection, Mapping
from typing import Any, Literal, get_args

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from megatron.config.section import DeepSpeedBlock, Section, require

SparseType = Literal["sparse_fixed", "sparse_variable", "local", "bigbird", "bslongformer"]
AttentionType = Literal["global", SparseType]
SPARSE_TYPES = frozenset(get_args(SparseType))
_NOT_TRANSFORMERS = ("gmlp", "amlp", "mamba", "rwkv")


def expand_attention_config(entries: list[Any] | None, num_layers: int) -> list[AttentionType]:
    """One type for each layer. `flash` is the same function as `global`."""
    names: list[Any] = []
    for entry in entries or [[["global"], "all"]]:
        if isinstance(entry, str):
            names.append(entry)
            continue
        require(
            isinstance(entry, list | tuple)
            and len(entry) == 2
            and isinstance(entry[0], list | tuple)
            and entry[0]
            and (entry[1] == "all" or (isinstance(entry[1], int) and 0 <= entry[1] <= num_layers)),
            f'attention_config: {entry} is not of the form [[types], repeats or "all"], '
            f"with at most num_layers ({num_layers}) repeats",
        )
        pattern, repeats = entry
        names += list(pattern) * (num_layers // len(pattern) if repeats == "all" else repeats)
    types: list[Any] = [str(name).lower() for name in names]
    known = ["global", "flash", *sorted(SPARSE_TYPES)]
    for name in types:
        require(
            name not in _NOT_TRANSFORMERS,
            f"attention_config: {name} is not supported. For a recurrent layer, set mixer to "
            "mamba2, gated_deltanet or kda; see docs/reference/hybrid.md",
        )
        require(name in known, f"attention_config: {name} is not one of {', '.join(known)}")
    require(
        len(types) == num_layers,
        f"attention_config describes {len(types)} layers, but num_layers is {num_layers}",
    )
    return ["global" if name == "flash" else name for name in types]


class SparsityConfig(DeepSpeedBlock):
    """The patterns of block-sparse attention."""

    block: PositiveInt = 16
    """Number of tokens in a block."""
    different_layout_per_head: bool = False
    """Give each head its own random blocks, and allow `num_different_global_patterns`."""
    num_local_blocks: PositiveInt | None = None
    """Window size in blocks, by default 4. In `sparse_fixed`, the sequence is cut into windows of
    this size. In `local`, a block sees half this many earlier blocks, rounded down."""
    num_sliding_window_blocks: PositiveInt | None = None
    """In `bigbird` and `bslongformer`, a block sees half this many earlier blocks, rounded down.
    The default is 3. `local` uses it too if `num_local_blocks` is unset."""
    num_global_blocks: NonNegativeInt = 1
    """Number of blocks that all later blocks see: the last ones of each window in `sparse_fixed`,
    where it must divide `num_local_blocks`, or the first ones of the sequence in `bigbird`."""
    num_different_global_patterns: PositiveInt = 1
    """In `sparse_fixed`, the heads cycle through this many choices of global blocks, counted back
    from the end of the window. It is at most `num_local_blocks / num_global_blocks`."""
    num_random_blocks: NonNegativeInt | None = None
    """Number of random blocks drawn for each query block. `bigbird` draws among the blocks up to
    the query's, by default 1. `sparse_variable` draws from the whole sequence, by default 0."""
    local_window_blocks: list[PositiveInt] = Field(default=[4])
    """In `sparse_variable`, the sizes of the successive windows, in blocks. The last size
    repeats."""
    global_block_indices: list[NonNegativeInt] = Field(default=[0])
    """The global blocks of `sparse_variable` and `bslongformer`. With `global_block_end_indices`,
    each entry starts a range of global blocks."""
    global_block_end_indices: list[NonNegativeInt] | None = None
    """The exclusive end of each range that `global_block_indices` starts."""
    random_blocks: list[list[list[list[NonNegativeInt]]]] | None = None
    """Fixed blocks to use instead of random ones, as a list of key blocks for each
    `[layer][head][query block]`. A single head applies to all heads. Empty layers and missing query
    blocks are drawn at random."""

    @property
    def fixed_window(self) -> int:
        return self.num_local_blocks or 4

    def pattern(self) -> dict[str, Any]:
        return self.model_dump(include=set(type(self).model_fields))

    def check(self, types: Collection[str]) -> None:
        if "sparse_fixed" in types:
            window, global_blocks = self.fixed_window, self.num_global_blocks
            require(
                global_blocks > 0 and window % global_blocks == 0,
                "sparsity_config: num_global_blocks must divide num_local_blocks",
            )
            require(
                self.num_different_global_patterns
                <= (window // global_blocks if self.different_layout_per_head else 1),
                "sparsity_config: num_different_global_patterns above 1 needs "
                "different_layout_per_head, and is at most num_local_blocks / num_global_blocks",
            )
        starts, ends = self.global_block_indices, self.global_block_end_indices
        require(
            ends is None or (len(starts) == len(ends) and all(map(int.__lt__, starts, ends))),
            "sparsity_config: each of global_block_indices needs a larger "
            "entry in global_block_end_indices",
        )
        require(self.local_window_blocks, "sparsity_config: local_window_blocks is empty")
        if self.random_blocks:
            require(
                len(self.random_blocks) == len(types),
                f"sparsity_config: random_blocks needs an entry for each of the {len(types)} "
                "layers; write [] for a layer that has none",
            )
            heads = (head for layer in self.random_blocks for head in layer)
            require(
                all(max(row, default=0) <= at for head in heads for at, row in enumerate(head)),
                "sparsity_config: a row of random_blocks names a block after its own",
            )


_ORIGINAL = "original_max_position_embeddings"
ROPE_KEYS = {
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL),
    "linear": ("factor",),
    "yarn": (
        *("factor", _ORIGINAL, "beta_fast", "beta_slow", "truncate"),
        *("attention_factor", "mscale", "mscale_all_dim"),
    ),
    "longrope": ("factor", _ORIGINAL, "short_factor", "long_factor", "attention_factor"),
}
"""The keys of each `rope_type`."""


class RopeScaling(Section):
    """The scaling of rotary frequencies for a longer context, with `transformers`' key names."""

    rope_type: Literal["llama3", "linear", "yarn", "longrope"] = "llama3"
    """The scaling method, also spelled `type`. `linear` (Gemma 3) needs `factor`. `yarn` (DeepSeek,
    gpt-oss, Qwen3) also needs `original_max_position_embeddings`, and `longrope` (Phi-3) needs both
    of these, `short_factor` and `long_factor`."""
    factor: PositiveFloat = 8.0
    """How many times longer the context becomes. The default applies only to `llama3`."""
    low_freq_factor: PositiveFloat = 1.0
    """`llama3` fully scales the frequencies that complete fewer than this many rotations in the
    original context."""
    high_freq_factor: PositiveFloat = 4.0
    """`llama3` leaves unchanged the frequencies that complete more than this many rotations in the
    original context."""
    original_max_position_embeddings: PositiveInt = 8192
    """The context length before scaling. The default applies only to `llama3`."""
    beta_slow: PositiveFloat = 1.0
    """`yarn` fully scales the frequencies that complete fewer than this many rotations in the
    original context."""
    beta_fast: PositiveFloat = 32.0
    """`yarn` leaves unchanged the frequencies that complete more than this many rotations in the
    original context."""
    truncate: bool = True
    """`yarn` rounds the limits from `beta_slow` and `beta_fast` outwards to whole channels."""
    attention_factor: PositiveFloat | None = None
    """`yarn` and `longrope` multiply the rotated channels by this factor. By default it is computed
    from `factor`."""
    mscale: NonNegativeFloat | None = None
    """With `yarn` and `mscale_all_dim`, the default `attention_factor` is g(`mscale`) /
    g(`mscale_all_dim`), where g(w) = 1 + 0.1 x w x ln(`factor`)."""
    mscale_all_dim: NonNegativeFloat | None = None
    """See `mscale`. Latent attention also multiplies its logits by the square of
    g(`mscale_all_dim`)."""
    short_factor: tuple[PositiveFloat, ...] = ()
    """`longrope`'s divisor for each frequency, in a sequence that fits the original context."""
    long_factor: tuple[PositiveFloat, ...] = ()
    """`longrope`'s divisor for each frequency, at every position of a sequence that is longer than
    the original context. With `document_masking`, each document counts as a sequence."""

    @property
    def amplitude(self) -> float:
        """The factor on the cosines and sines."""
        if self.attention_factor:
            return self.attention_factor
        if self.rope_type == "longrope" and self.factor > 1:
            return math.sqrt(1 + math.log(self.factor, self.original_max_position_embeddings))
        if self.mscale and self.mscale_all_dim:
            return self.yarn_gain(self.mscale) / self.yarn_gain(self.mscale_all_dim)
        return self.yarn_gain(1) if self.rope_type == "yarn" else 1.0

    def yarn_gain(self, weight: float) -> float:
        """YaRN's factor on queries and on keys, which keeps attention as sharp as it was."""
        return 1 + 0.1 * weight * math.log(max(self.factor, 1))

    def fingerprint(self) -> dict[str, Any]:
        values = self.model_dump(mode="json", exclude={"mscale", "mscale_all_dim"})
        if "attention_factor" in ROPE_KEYS[self.rope_type]:
            values["attention_factor"] = round(self.amplitude, 12)
        return values

    @model_serializer(mode="wrap")
    def _own_keys(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        own = ("rope_type", *ROPE_KEYS[self.rope_type])
        return {key: value for key, value in dump(self).items() if key in own and value is not None}

    @model_validator(mode="before")
    @classmethod
    def _read_type(cls, values: Any) -> Any:
        if not isinstance(values, Mapping) or "type" not in values:
            return values
        values = dict(values)
        kind = values.pop("type")
        require(values.setdefault("rope_type", kind) == kind, "type and rope_type differ")
        return values

    @model_validator(mode="after")
    def _check(self) -> "RopeScaling":
        kind, given = self.rope_type, self.model_fields_set - {"rope_type"}
        foreign = sorted(given - set(ROPE_KEYS[kind]))
        require(not foreign, f"rope_type {kind} does not take {', '.join(foreign)}")
        needed = {"factor", _ORIGINAL, "short_factor", "long_factor"} & set(ROPE_KEYS[kind])
        missing = sorted(needed - given)
        require(kind == "llama3" or not missing, f"rope_type {kind} needs {', '.join(missing)}")
        require(
            self.low_freq_factor < self.high_freq_factor,
            "low_freq_factor must be below high_freq_factor",
        )
        require(self.beta_slow <= self.beta_fast, "beta_slow must not be above beta_fast")
        require(self.original_max_position_embeddings > 1, f"{_ORIGINAL} must be above 1")
        return self
