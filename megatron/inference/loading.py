"""Finding, checking and loading the model that generation and evaluation run."""

from dataclasses import dataclass

from megatron import print_rank_0
from megatron.checkpoint import (
    Checkpoint,
    check_same_model,
    check_same_tokenizer,
    config_with,
    load_weights,
    starting_point,
)
from megatron.config import CheckpointConfig, Config, Settings, build_section
from megatron.engines import ShardedModel
from megatron.errors import UserError
from megatron.inference.language_model import LanguageModel
from megatron.mpu.startup import join_job
from megatron.tokenizer import Tokenizer, build_tokenizer


@dataclass(frozen=True)
class StoredModel:
    """A checkpoint, with a config and a tokenizer that are known to fit it."""

    config: Config
    tokenizer: Tokenizer
    checkpoint: Checkpoint

    @classmethod
    def find(cls, settings: Settings) -> "StoredModel":
        places = build_section(CheckpointConfig, settings)
        checkpoint = starting_point(places)
        if checkpoint is None:
            folder = places.load or places.save
            cause = f"there is no checkpoint in {folder}" if folder else "load is not set"
            raise UserError(
                f"{cause}. Set load to a checkpoint, or to a Hugging Face folder or name."
            )
        config = config_with(settings, checkpoint)
        tokenizer = build_tokenizer(config.tokenizer)
        check_same_model(config, checkpoint, tokenizer.vocab_size, weights_only=True)
        check_same_tokenizer(tokenizer, config, checkpoint)
        return cls(config, tokenizer, checkpoint)

    def load(self) -> LanguageModel:
        """Join the job, and read this rank's part of the weights."""
        mesh, device = join_job(self.config)
        model = ShardedModel(self.config, self.checkpoint.vocab_size, mesh, device, training=False)
        load_weights(model, self.checkpoint.tensors(self.config.model))
        print_rank_0(f"loaded {self.checkpoint.location} on {device.type}: {mesh.layout}")
        return LanguageModel(model, self.tokenizer)
