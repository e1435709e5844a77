"""The base class of Hugging Face families, and how a family maps our tensors to its own."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import ClassVar

import torch
from pydantic import TypeAdapter
from torch import Tensor

from megatron.checkpoint.compatibility import describe_differences
from megatron.checkpoint.huggingface.config_rules import Keys, Rule, read_all
from megatron.config import ModelConfig
from megatron.config.registry import Spec
from megatron.errors import UserError
from megatron.model.lora import TASK_HEAD
from megatron.tokenizer import HuggingFaceTokenizer

Split = Callable[[ModelConfig, int], list[list[range]]]
"""A function of the model and our tensor's row count, giving our rows for each of their tensors."""
SCORE = "score"
"""The last layer of every family's sequence classifier."""
# Keys that only repeat a difference in `pos_emb`.
_POSITION_DETAILS = (
    "max_position_embeddings",
    "opt_pos_emb_offset",
    "rotary_pct",
    "rotary_emb_base",
    "rpe_num_buckets",
    "rpe_max_distance",
)
_LAYER_KEYS = ("mixer", "feed_forward", "block")
_REQUIRED = ("lm_class", "default_vocab_size", "rules", "outer_modules", "block_modules")


def all_rows(model: ModelConfig, rows: int) -> list[list[range]]:
    return [[range(rows)]]


def halves(model: ModelConfig, rows: int) -> list[list[range]]:
    return [[range(rows // 2)], [range(rows // 2, rows)]]


def query_key_value(model: ModelConfig, rows: int) -> list[list[range]]:
    heads = (0, model.num_attention_heads, model.kv_heads, model.kv_heads)
    edges = accumulate(count * model.head_width for count in heads)
    return [[range(start, stop)] for start, stop in pairwise(edges)]


def head_by_head(model: ModelConfig, rows: int) -> list[list[range]]:
    """One tensor of q0 k0 v0 q1 k1 v1 ..."""
    third, width = rows // 3, model.head_width
    starts = (head + kind for head in range(0, third, width) for kind in (0, third, 2 * third))
    return [[range(start, start + width) for start in starts]]


@dataclass(frozen=True)
class Part:
    """A tensor of theirs: runs of the rows of ours, joined, and then perhaps transposed."""

    name: str
    runs: list[range]
    transposed: bool

    def shape(self, ours: tuple[int, ...]) -> tuple[int, ...]:
        shape = (sum(map(len, self.runs)), *ours[1:])
        return shape[::-1] if self.transposed else shape

    @cached_property
    def span(self) -> range:
        """The range of our rows from the first to the last that it holds."""
        return range(min(run.start for run in self.runs), max(run.stop for run in self.runs))

    def cut_from(self, ours: Tensor, first_row: int) -> Tensor:
        pieces = [ours[run.start - first_row : run.stop - first_row] for run in self.runs]
        joined = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        return joined.t() if self.transposed else joined


class Modules:
    """The Hugging Face modules that hold the weight and the bias of one of ours."""

    def __init__(self, *names: str, split: Split = all_rows, transposed: bool = False) -> None:
        self.names = names
        self.split = split
        self.transposed = transposed

    def parts(self, model: ModelConfig, prefix: str, kind: str, rows: int) -> list[Part]:
        return [
            Part(f"{prefix}{name}.{kind}", runs, self.transposed and kind == "weight")
            for name, runs in zip(self.names, self.split(model, rows), strict=True)
        ]


class EachExpert(Modules):
    """The modules for one of our stacked expert tensors. `{}` in a name is the expert's number."""

    def parts(self, model: ModelConfig, prefix: str, kind: str, rows: int) -> list[Part]:
        each = rows // model.moe_num_experts
        return [
            Part(
                f"{prefix}{name.format(expert)}.weight",
                [range(expert * each + run.start, expert * each + run.stop) for run in runs],
                self.transposed,
            )
            for expert in range(model.moe_num_experts)
            for name, runs in zip(self.names, self.split(model, each), strict=True)
        ]


class Family(Spec):
    """The config keys and tensor names of one `model_type`, declared once for import and export.

    Subclass this or a relative in `families`, and `@register` it under its `model_type`, which is
    also its name for `--architecture`. In this package, "ours" is deepy's and "theirs" is
    `transformers`'.
    """

    kind = "Hugging Face family"
    registry: ClassVar[dict[str, type[Spec]]] = {}

    lm_class: ClassVar[str]
    """The name of the language model's class, such as `LlamaForCausalLM`."""
    default_vocab_size: ClassVar[int]
    fixed: ClassVar[Keys] = {}
    """Our keys that all the family's models share."""
    rules: ClassVar[tuple[Rule, ...]]
    """The rules that translate config.json. Export refuses a model that they do not reproduce."""
    trunk: ClassVar[str] = "model."
    """The prefix of all their tensors but the output layer's."""
    outer_modules: ClassVar[dict[str, Modules]]
    """The Hugging Face modules for each of deepy's outside the blocks."""
    blocks: ClassVar[str] = "layers"
    """The name of their list of blocks."""
    block_modules: ClassVar[dict[str, Modules]]
    """The Hugging Face modules for each module or parameter of a deepy block."""
    output_layer: ClassVar[str] = "lm_head"

    task: str = "lm"
    """The head that the model has: `lm`, `classification` or `embedding`."""

    @classmethod
    def __pydantic_init_subclass__(cls, **keywords: object) -> None:
        missing = [name for name in _REQUIRED if not hasattr(cls, name)]
        if missing:
            raise UserError(f"{cls.__name__} must define {' and '.join(missing)}")

    @classmethod
    def registered(cls) -> dict[str, "Family"]:
        """Every family by its name, in the order in which an export tries them."""
        return {name: Family.model_validate(name) for name in cls.registry}

    @property
    def model_type(self) -> str:
        return self.type

    @property
    def model_class(self) -> str:
        """The name of the class that has the task's head."""
        stem = re.sub("ForCausalLM|LMHeadModel", "", self.lm_class)
        endings = {"classification": "ForSequenceClassification", "embedding": "Model"}
        return stem + endings[self.task] if self.task in endings else self.lm_class

    @property
    def has_experts(self) -> bool:
        return "mlp.router" in self.block_modules

    def for_task(self, task: str) -> "Family":
        return self.model_copy(update={"task": task})

    def tokenizer_warning(self, tokenizer: HuggingFaceTokenizer) -> str | None:
        """What an export should say if `transformers` would misread this tokenizer."""
        return None

    def read_config(self, config: Keys) -> Keys:
        keys = read_all(self.rules, config)
        return self.fixed | {key: value for key, value in keys.items() if value is not None}

    def write_config(self, model: ModelConfig) -> Keys:
        keys = {key: value for rule in self.rules for key, value in rule.write(model).items()}
        return {"architectures": [self.model_class], "model_type": self.model_type} | keys

    def unsupported_keys(self, model: ModelConfig) -> list[str]:
        """The keys of the model's fingerprint that do not survive being written and read back."""
        keys = self.read_config(self.write_config(model))
        for key in keys.keys() & _LAYER_KEYS:
            annotation = ModelConfig.model_fields[key].rebuild_annotation()
            keys[key] = TypeAdapter(annotation).validate_python(keys[key])
        nearest = ModelConfig.model_construct(**keys)  # unchecked: it need not be a valid model
        wanted = model.fingerprint()
        if nearest.pos_emb != model.pos_emb:
            wanted = {key: wanted[key] for key in wanted if key not in _POSITION_DETAILS}
        if model.moe_top_k > 1:  # the routers then differ in training only
            wanted.pop("moe_router_type", None)
        wanted.pop("sparsity_config")  # `attention_config` says the same, and shorter
        return describe_differences(wanted, nearest.fingerprint())

    def parts(self, model: ModelConfig, name: str, shape: tuple[int, ...]) -> list[Part]:
        """The Hugging Face tensors that make up deepy's tensor `name`."""
        module, _, kind = name.rpartition(".")
        prefix = "" if self.task == "embedding" else self.trunk
        modules: Modules | None
        if module == "head":
            prefix, modules = "", Modules(self.output_layer)
        elif name == TASK_HEAD:
            prefix, modules = "", Modules(SCORE)
        elif block := re.fullmatch(r"block(\d+)\.(.+)", module):
            prefix, known = f"{prefix}{self.blocks}.{block[1]}.", self.block_modules
            modules = known.get(f"{block[2]}.{kind}") or known.get(block[2])
        else:
            modules = self.outer_modules.get(module)
        if modules is None:
            raise UserError(f"{self.label} has no name for the tensor {name}")
        return modules.parts(model, prefix, kind, shape[0])
