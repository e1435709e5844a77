"""Starting from a checkpoint whose last layer is another task's, or has other labels."""

from typing import Any

from megatron.checkpoint.base import Checkpoint, Tensors
from megatron.checkpoint.new_parameters import WithNewParameters, is_head
from megatron.config import Config, ModelConfig
from megatron.config.task import stored_head
from megatron.errors import UserError
from megatron.model.size import parameter_shardings


def with_head_for(config: Config, checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint, with a newly initialised head unless it has the config's."""
    is_same = stored_head(checkpoint.settings) == config.task.head
    return checkpoint if is_same else WithNewHead(checkpoint, config)


class WithNewHead(Checkpoint):
    """A checkpoint of weights only: stored ones up to the final norm, and new ones after it."""

    def __init__(self, stored: Checkpoint, config: Config) -> None:
        freezes_head = config.lora.lora_rank and not config.lora.lora_train_embeddings
        if freezes_head and config.task.objective.has_lm_head and config.model.no_weight_tying:
            raise UserError(
                f"{stored.location} has no output layer for task: lm, and lora_rank would freeze "
                "a new one. Set lora_train_embeddings, or load a language model."
            )
        self._stored, self._config = stored, config
        self.location, self.vocab_size = stored.location, stored.vocab_size
        self.tokenizer, self.free_keys = stored.tokenizer, stored.free_keys
        self.generation = stored.generation
        self.settings = stored.settings | config.task.head

    def inherited(self, model: ModelConfig) -> dict[str, Any]:
        return self._stored.inherited(model)

    def tensors(self, model: ModelConfig) -> Tensors:
        wanted = parameter_shardings(self._config, self.vocab_size)
        new = {name: spec for name, spec in wanted.items() if is_head(name)}
        tensors = WithNewParameters(self._stored.trunk_tensors(model), new, self._config)
        for name in tensors.shapes.keys() - new.keys():
            if is_head(name):
                del tensors.shapes[name]
        return tensors
