"""Checking a tokenizer against a checkpoint, and adding embedding rows for its new tokens.

A new row is the mean of the old tokens' rows. The old logits then stay the same, and a new token
starts with a probability of at most 1 / the old vocabulary's size.
"""

import math
from typing import Any

import torch
from torch import Tensor

from megatron.checkpoint.base import Checkpoint, Tensors
from megatron.checkpoint.lora import stored_lora
from megatron.checkpoint.new_parameters import row_blocks
from megatron.config import Config, ModelConfig
from megatron.config.model.shape import round_up
from megatron.errors import UserError
from megatron.model.lora import VOCABULARY_MATRICES
from megatron.mpu import Box
from megatron.tokenizer import HuggingFaceTokenizer, Tokenizer, build_tokenizer
from megatron.tokenizer.huggingface import UnresolvedTokenizer
from megatron.tokenizer.rules import differing_rules


def tokenizer_for(config: Config, checkpoint: Checkpoint) -> Tokenizer:
    """The tokenizer with which to run, export or average the stored model."""
    tokenizer, stored = _build_both(config, checkpoint)
    if stored is None:
        return tokenizer
    _changed_ids(tokenizer, stored, checkpoint)
    if checkpoint.progress is None:  # not trained here, so its folder's rules are not binding
        return tokenizer
    return _as_in_training(tokenizer, stored, checkpoint, stored.vocab_size)


def fit_vocabulary(
    config: Config, source: Checkpoint | None, resumes: bool
) -> tuple[Config, Tokenizer, Checkpoint | None]:
    """A training run's tokenizer, with its config and its source as any new tokens need them."""
    if source is None:
        return config, build_tokenizer(config.tokenizer), None
    tokenizer, stored = _build_both(config, source)
    if resumes:
        if stored:
            _changed_ids(tokenizer, stored, source)
            size = max(tokenizer.vocab_size, stored.vocab_size)
            tokenizer = _as_in_training(tokenizer, stored, source, size)
        return _with_stored_lora_embeddings(config, source), tokenizer, source
    new_ids = range(source.vocab_size, tokenizer.vocab_size)
    has_new_tokens = bool(_changed_ids(tokenizer, stored, source) if stored else new_ids)
    # With nothing to compare it to, a larger vocabulary is more likely another model's.
    if new_ids and (stored or tokenizer.added_ids.issuperset(new_ids)):
        # Keep the rows as aligned as they were. `peft` resizes to the tokenizer's exact size.
        multiple = math.gcd(source.vocab_size, config.model.make_vocab_size_divisible_by)
        rows = round_up(tokenizer.vocab_size, 1 if config.lora.lora_rank else multiple)
        known = min(source.vocab_size, (stored or tokenizer).vocab_size)
        source = WithNewTokens(source, rows, known)
    if config.lora.lora_rank and config.lora.lora_train_embeddings is None and has_new_tokens:
        config = config.updated(lora_train_embeddings=True)
    return config, tokenizer, source


class WithNewTokens(Checkpoint):
    """A checkpoint's weights, whose embedding and output layer have grown to `rows`.

    A new row is the mean of the first `known` ones. Its logit is then the mean of theirs, so by
    Jensen's inequality a new token gets a probability of at most 1 / `known`.
    """

    def __init__(self, stored: Checkpoint, rows: int, known: int) -> None:
        self._stored, self._known, self.vocab_size = stored, known, rows
        self.location, self.settings = stored.location, stored.settings
        self.tokenizer, self.free_keys = stored.tokenizer, stored.free_keys
        self.generation, self.plugins = stored.generation, stored.plugins

    def inherited(self, model: ModelConfig) -> dict[str, Any]:
        return self._stored.inherited(model)

    def tensors(self, model: ModelConfig) -> Tensors:
        return _WithMeanRows(self._stored.tensors(model), self.vocab_size, self._known)

    def trunk_tensors(self, model: ModelConfig) -> Tensors:
        return _WithMeanRows(self._stored.trunk_tensors(model), self.vocab_size, self._known)


class _WithMeanRows:
    def __init__(self, stored: Tensors, rows: int, known: int) -> None:
        self._stored, self._known = stored, known
        self._means: dict[str, Tensor] = {}
        self.shapes = {
            name: (rows, shape[1]) if name in VOCABULARY_MATRICES else shape
            for name, shape in stored.shapes.items()
        }

    def read(self, name: str, box: Box) -> Tensor:
        if name not in VOCABULARY_MATRICES or box[0].stop <= self._stored.shapes[name][0]:
            return self._stored.read(name, box)
        rows, columns = box
        first_new = max(rows.start, self._stored.shapes[name][0])
        new = self._mean(name)[columns].expand(rows.stop - first_new, -1)
        if first_new == rows.start:
            return new.contiguous()
        old = self._stored.read(name, (slice(rows.start, first_new), columns))
        return torch.cat([old.float(), new])

    def _mean(self, name: str) -> Tensor:
        """The mean row, summed in the same blocks on every rank so that no layout changes it."""
        if name not in self._means:
            blocks = row_blocks(self._known, self.shapes[name][1])
            sums = [self._stored.read(name, box).sum(0, dtype=torch.float64) for box in blocks]
            self._means[name] = (torch.stack(sums).sum(0) / self._known).float()
        return self._means[name]


def _build_both(config: Config, checkpoint: Checkpoint) -> tuple[Tokenizer, Tokenizer | None]:
    """The config's tokenizer, and the checkpoint's if that is another one and can be built."""
    tokenizer, vocab_file = build_tokenizer(config.tokenizer), config.tokenizer.vocab_file
    if checkpoint.tokenizer is None or checkpoint.tokenizer == config.tokenizer:
        return tokenizer, None
    try:
        stored = build_tokenizer(checkpoint.tokenizer)
    except UserError:  # which may be why the config names its own
        return tokenizer, None
    if isinstance(tokenizer, HuggingFaceTokenizer) and isinstance(stored, HuggingFaceTokenizer):
        tokenizer.inherit_settings(stored)
        # Under the run's own config, the template is the one that it may have taken from its data.
        if checkpoint.progress and checkpoint.settings.get("vocab_file") == vocab_file:
            tokenizer.take_chat_template(stored.chat_settings)
    return tokenizer, stored


def _changed_ids(tokenizer: Tokenizer, stored: Tokenizer, checkpoint: Checkpoint) -> list[int]:
    """The tokens that are new, or reserved ones under a new name. Any other change is refused."""
    now, before = tokenizer.pieces(), stored.pieces()
    changed = sorted(token for token in now if now[token] != before.get(token))
    added, old_pieces = tokenizer.added_ids | stored.added_ids, set(before.values())
    for token in changed:
        if token in before and (token not in added or now[token] in old_pieces):
            raise _another_tokenizer(
                checkpoint, f"id {token} is {now[token]!r}, but {before[token]!r} there"
            )
    return changed


def _as_in_training(
    tokenizer: Tokenizer, stored: Tokenizer, checkpoint: Checkpoint, size: int
) -> Tokenizer:
    """The tokenizer to use: the stored one, where the two read the same files differently."""
    now, before = tokenizer.rule_digests(size), stored.rule_digests(size)
    if names := differing_rules(now, before):
        raise _another_tokenizer(checkpoint, f"they differ in their {' and '.join(names)}")
    reads_alike = all(now[name][0] == before[name][0] for name in now if name in before)
    if isinstance(stored, UnresolvedTokenizer):
        return tokenizer
    return tokenizer if reads_alike and not isinstance(tokenizer, UnresolvedTokenizer) else stored


def _another_tokenizer(checkpoint: Checkpoint, difference: str) -> UserError:
    return UserError(
        f"the tokenizer of vocab_file is not the one in {checkpoint.location}: {difference}. "
        "Remove tokenizer_type, vocab_file and merge_file to use the checkpoint's, and token "
        "files made with it. To add tokens, start a new run with finetune."
    )


def _with_stored_lora_embeddings(config: Config, source: Checkpoint) -> Config:
    """The config with the `lora_train_embeddings` that the run's first start chose."""
    wanted, lora = config.lora.lora_train_embeddings, stored_lora(source)
    stored = bool(lora.lora_train_embeddings)
    if not (config.lora.lora_rank and lora.lora_rank) or bool(wanted) == stored:
        return config
    if wanted is not None:
        raise UserError(
            f"lora_train_embeddings is {wanted}, but {stored} in {source.location}. Remove it, or "
            "start a new run from those weights with finetune and a new save folder."
        )
    return config.updated(lora_train_embeddings=True)
