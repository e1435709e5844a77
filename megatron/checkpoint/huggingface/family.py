"""A `model_type` of `transformers`, and the translation that its declaration gives."""

import re
from dataclasses import dataclass, replace

from megatron.checkpoint.compatibility import describe_differences
from megatron.checkpoint.huggingface.config_rules import Keys, Rule
from megatron.checkpoint.huggingface.tensor_rules import Modules, Part
from megatron.config import ModelConfig
from megatron.model.lora import TASK_HEAD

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


@dataclass(frozen=True)
class Family:
    model_type: str
    model_class: str
    default_vocab_size: int
    fixed: Keys
    """Our keys that all its models share."""
    rules: tuple[Rule, ...]
    trunk: str
    """The prefix of all tensors but the output layer's."""
    outer_modules: dict[str, Modules]
    blocks: str
    block_modules: dict[str, Modules]
    output_layer: str = "lm_head"

    @property
    def has_experts(self) -> bool:
        return "mlp.router" in self.block_modules

    def for_task(self, task: str) -> "Family":
        """The same model under the class that has this task's head."""
        stem = re.sub("ForCausalLM|LMHeadModel", "", self.model_class)
        if task == "classification":
            return replace(self, model_class=f"{stem}ForSequenceClassification")
        return replace(self, model_class=f"{stem}Model", trunk="") if task == "embedding" else self

    def read_config(self, config: Keys) -> Keys:
        keys = {key: value for rule in self.rules for key, value in rule.read(config).items()}
        return self.fixed | {key: value for key, value in keys.items() if value is not None}

    def write_config(self, model: ModelConfig) -> Keys:
        keys = {key: value for rule in self.rules for key, value in rule.write(model).items()}
        return {"architectures": [self.model_class], "model_type": self.model_type} | keys

    def unsupported_keys(self, model: ModelConfig) -> list[str]:
        """The keys of the model's function that do not survive being written and read back."""
        nearest = ModelConfig.model_construct(**self.read_config(self.write_config(model)))
        wanted = model.fingerprint()
        if nearest.pos_emb != model.pos_emb:
            wanted = {key: wanted[key] for key in wanted if key not in _POSITION_DETAILS}
        if model.moe_top_k > 1:  # the routers then differ in training only
            wanted.pop("moe_router_type", None)
        wanted.pop("sparsity_config")  # `attention_config` says the same, and shorter
        return describe_differences(wanted, nearest.fingerprint())

    def parts(self, model: ModelConfig, name: str, shape: tuple[int, ...]) -> list[Part]:
        """Their tensors that make up our tensor `name`."""
        module, _, kind = name.rpartition(".")
        if module == "head":
            prefix, modules = "", Modules(self.output_layer)
        elif name == TASK_HEAD:
            prefix, modules = "", Modules(SCORE)
        elif block := re.fullmatch(r"block(\d+)\.(.+)", module):
            prefix = f"{self.trunk}{self.blocks}.{block[1]}."
            modules = self.block_modules.get(f"{block[2]}.{kind}") or self.block_modules[block[2]]
        else:
            prefix, modules = self.trunk, self.outer_modules[module]
        return modules.parts(model, prefix, kind, shape[0])
