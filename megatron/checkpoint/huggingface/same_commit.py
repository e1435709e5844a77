"""Checking that hosts with separate Hugging Face caches have read the same commit."""

from megatron.config import Config
from megatron.errors import UserError
from megatron.mpu.consistency_checks import first_difference
from megatron.tokenizer.hub import commit_of


def check_same_commit(config: Config) -> None:
    """A collective check for a branch that has moved, or an offline host's stale cache."""
    names = [config.checkpoint.load, config.tokenizer.vocab_file]
    if difference := first_difference(list(map(commit_of, names))):
        rank, first, other = difference
        for name, ours, theirs in zip(names, first, other, strict=True):
            if ours and theirs and ours != theirs:
                raise UserError(
                    f"{name} is commit {ours} for rank 0, but {theirs} for rank {rank}. Name one "
                    "commit, as owner/name@commit, or give the hosts one HF_HOME."
                )
