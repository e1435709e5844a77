"""The whole config: flat keys sorted into their sections, and checked."""

import math
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import islice
from typing import Any, TypeVar

from pydantic import ValidationError

from megatron.config.limits import check_limits
from megatron.config.model.multipliers import MUP_KEYS
from megatron.config.parsing import neox_keys
from megatron.config.parsing.as_typed import Key
from megatron.config.parsing.secrets import (
    FREE_FORM_KEYS,
    as_stored,
    is_secret_name,
    without_secrets,
)
from megatron.config.parsing.settings import Settings, as_block, entry_of
from megatron.config.plugins import PLUGINS, blaming_plugins, plugin_line, plugins_of
from megatron.config.precision import short_name
from megatron.config.schema import SECTION_OF_KEY, SECTIONS, Sections
from megatron.config.section import Section, require
from megatron.errors import UserError

_MOST_PROBLEMS = 50
_WITHOUT_COMPONENTS = ("tokenizer", "training", "precision", "checkpoint", "reporting", "launch")
_SectionT = TypeVar("_SectionT", bound=Section)
_SAME_WORD = 0.75  # "layres" and "layers" reach it; "eval" and "valid" do not


@dataclass(frozen=True)
class Config(Sections):
    """A whole config, typed and checked."""

    settings: Settings
    """What the sections were built from."""

    @classmethod
    def from_settings(cls, settings: Settings) -> "Config":
        settings.load_plugins()
        config = cls(**_build_sections(settings, SECTIONS), settings=settings)
        try:
            with blaming_plugins():
                config._check_across_sections()
        except ValueError as error:
            raise UserError(_with_origins(str(error), settings)) from None
        return config

    @classmethod
    def from_values(cls, values: dict[str, Any]) -> "Config":
        return cls.from_settings(Settings().updated(values, "the given values"))

    def updated(self, **values: Any) -> "Config":
        return Config.from_settings(self.settings.updated(values, "an override"))

    @property
    def seq_length(self) -> int:
        return self.training.seq_length or self.model.max_position_embeddings

    def resolved(self) -> dict[str, Any]:
        """Every key that has an effect, with its value or default, as JSON types.

        Secrets are left out, and so is `plugins`: a stored config names no code to import.
        """
        return {
            key: as_stored(section, key, value)
            for name, section in SECTIONS.items()
            for key, value in getattr(self, name).model_dump(mode="json").items()
            if key != PLUGINS
        } | {"seq_length": self.seq_length}

    def needed_plugins(self) -> dict[str, dict[str, str]]:
        """The components that come from plugins and their files, by section, for a checkpoint."""
        needed = {name: plugins_of(getattr(self, name).components()) for name in SECTIONS}
        return {name: plugins for name, plugins in needed.items() if plugins}

    def keys_without_effect(self) -> list[str]:
        given = {key: value for key, value in self.settings.values.items() if value is not None}
        keys = [key for key in given if key in neox_keys.WITHOUT_EFFECT and given[key] != {}]
        if not self.model.use_mup:  # a checkpoint's settings give these keys with the value 1
            keys += [key for key in MUP_KEYS if given.get(key, 1) != 1]
        if "split" in given and "train_data_paths" in given:
            keys.append("split")
        sent = self.precision.communication_data_type
        in_use = self.precision.gradients(self.parallel.zero_optimization.stage)
        if sent and short_name(sent) != in_use:
            keys.append("communication_data_type")
        is_passed_on = self.parallel.engine == "deepspeed"
        for name in SECTIONS:
            for key, value in getattr(self, name):
                if isinstance(value, Section) and not (key == "zero_optimization" and is_passed_on):
                    keys += [f"{key}.{entry}" for entry in value.model_extra or ()]
        return sorted(keys)

    def _check_across_sections(self) -> None:
        model, parallel = self.model, self.parallel
        parallel.check_fits(model)
        check_limits(self)
        self.lora.check_targets(model)
        objective = self.task.objective
        require(
            not self.training.mtp_num_layers or not objective.reads_examples,
            f"mtp_num_layers needs rows of tokens, but {objective.label} trains on examples. "
            "Remove one or the other.",
        )
        require(
            not self.task.runs_teacher
            or self.training.train_micro_batch_size_per_gpu != "auto"
            or self.training.memory_per_rank_gib,
            "train_micro_batch_size_per_gpu: auto does not count the memory of the teacher. Give "
            "a number, or set memory_per_rank_gib to what the student may use",
        )
        has_own_head = objective.head == objective.type  # then loading rebuilds it from its keys
        for spec in [*model.components(), *[objective] * has_own_head]:
            for key, value in spec.model_dump(mode="json").items():
                require(
                    without_secrets({key: value}) == {key: value},
                    f"{key} of {spec.label} looks like a secret, but a checkpoint stores every "
                    "key of a layer or head. Rename it, or read the secret from the environment.",
                )
        require(
            not self.guards.spike_threshold
            or (self.checkpoint.save and not self.checkpoint.no_save_optim),
            "spike_threshold rolls back to a checkpoint, so it needs save, without no_save_optim",
        )
        require(
            self.seq_length <= model.max_position_embeddings,
            f"seq_length ({self.seq_length}) exceeds max_position_embeddings "
            f"({model.max_position_embeddings})",
        )
        length_factor = self.training.curriculum_learning.common_factor(self.seq_length)
        splitters = {"context_parallel_size": parallel.context_parallel_size}
        if parallel.sequence_parallel:
            splitters["with sequence_parallel, model_parallel_size"] = parallel.tensor
        require(
            length_factor % math.prod(splitters.values()) == 0,
            " times, ".join(f"{name} ({size})" for name, size in splitters.items() if size > 1)
            + f" must divide seq_length ({self.seq_length}) and every length of a curriculum",
        )
        require(
            not model.is_sparse or self.seq_length % model.sparsity_config.block == 0,
            f"the block of sparsity_config ({model.sparsity_config.block}) must divide "
            f"seq_length ({self.seq_length})",
        )


def check_before_loading(settings: Settings) -> None:
    """Check every section that does not wait for a checkpoint to supply the model."""
    settings.load_plugins()
    _build_sections(settings, SECTIONS.keys() - {"model", "task", "lora"})


def check_before_plugins(settings: Settings) -> None:
    """Check the key names, and the sections that no plugin extends. A plugin is slow to import."""
    _build_sections(settings, _WITHOUT_COMPONENTS)


def _build_sections(settings: Settings, names: Container[str]) -> dict[str, Any]:
    problems = list(islice(_key_problems(settings), _MOST_PROBLEMS))
    sections = {}
    for name in () if problems else filter(names.__contains__, SECTIONS):
        try:
            sections[name] = build_section(SECTIONS[name], settings)
        except UserError as error:
            problems.append(str(error))
    if problems:
        raise UserError("\n".join(problems))
    return sections


def build_section(section: type[_SectionT], settings: Settings) -> _SectionT:
    """Build one section from the keys that belong to it. This never imports a plugin."""
    values = {key: value for key, value in settings.values.items() if key in section.model_fields}
    try:
        with blaming_plugins():
            return section(**values)
    except ValidationError as error:
        problems = [
            _describe(dict(problem), settings) for problem in error.errors()[:_MOST_PROBLEMS]
        ]
        raise UserError("\n".join(problems)) from None


def _key_problems(settings: Settings) -> Iterator[str]:
    known = [*SECTION_OF_KEY, *neox_keys.WITHOUT_EFFECT, *neox_keys.REFUSED]
    for key, value in settings.values.items():
        origin = settings.origins[key]
        if key in neox_keys.REFUSED and neox_keys.is_switched_on(key, value):
            yield f"{origin}: {key}: {neox_keys.REFUSED[key][1]}"
        elif key in neox_keys.SHADOWS and (meant := neox_keys.shadowed_key(key, settings.values)):
            yield f"{origin}: {key} has no effect, in GPT-NeoX or here. Set {meant}, or remove it."
        elif key not in known:
            yield f"{origin}: unknown key {key}. {advice_for(key, SECTION_OF_KEY)}"


def _describe(problem: dict[str, Any], settings: Settings) -> str:
    message = problem["msg"].removeprefix("Value error, ")
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, Exception) and (place := plugin_line(cause)):
        message += f" ({place})"
    if not problem["loc"]:
        return _with_origins(message, settings)
    path, value = _as_written(problem["loc"], settings)
    key = ".".join(path)
    if problem["type"] == "missing":
        return _with_origins(f"{key} is required, and no config file sets it", settings)
    origin = settings.origins[path[0]]
    if problem["type"] == "extra_forbidden":
        blocks = Key.at(path[:-1], settings.values).blocks(as_block(value).get("type"))
        return f"{origin}: unknown key {key}. {_advice_in_block(path[-1], blocks)}"
    if message.startswith(key):
        return f"{origin}: {message}"
    hidden = without_secrets(problem["input"])
    is_free_form = problem["loc"][0] in FREE_FORM_KEYS or key == "optimizer.params"
    is_free_form |= isinstance(hidden, dict) or any(map(is_secret_name, path[1:]))
    shown = "" if is_free_form else f" is {hidden!r:.80}"
    return f"{origin}: {key}{shown}: {message[0].lower()}{message[1:]}"


def _as_written(location: Sequence[str | int], settings: Settings) -> tuple[list[str], Any]:
    """An error's path, without the index of a list that was left implicit, and its last block."""
    path: list[str] = []
    block = value = settings.values
    for name in location:
        if isinstance(name, str) or isinstance(value, list | tuple):
            path.append(str(name))
            block, value = value, entry_of(value, str(name))
    return path, block


def _with_origins(message: str, settings: Settings) -> str:
    """Append where each key that the message names was set."""
    words = dict.fromkeys(re.findall(r"\w+", message))
    places = [f"{word}: {settings.origins[word]}" for word in words if word in settings.origins]
    return f"{message} [{'; '.join(places)}]" if places else message


def advice_for(key: str, known: Iterable[str]) -> str:
    """The key's counterpart, or the key that it misspells. Merely similar names are no hint."""
    if key in neox_keys.NEEDS_CONVERTING:
        return f"{neox_keys.NEEDS_CONVERTING[key]}."
    meant = neox_keys.RENAMED.get(key) or _nearest(key, known)
    return f"Did you mean {meant}?" if meant else "docs/reference/config-keys.md lists the keys."


def _advice_in_block(key: str, blocks: Iterable[type[Section]]) -> str:
    """The entry that `key` misspells, or all that its block takes."""
    known = [*dict.fromkeys(name for block in blocks for name in block.model_fields)]
    meant = _nearest(key, known)
    return f"Did you mean {meant}?" if meant else f"This block takes {', '.join(known)}."


def _nearest(key: str, known: Iterable[str]) -> str | None:
    spellings = (name for name in known if _misspells(key[:100], name))
    return max(spellings, key=lambda name: _likeness(key, name), default=None)


def _misspells(key: str, name: str) -> bool:
    typed, words = key.split("_"), name.split("_")
    if "".join(typed) == "".join(words) or sorted(typed) == sorted(words):
        return True
    return len(typed) == len(words) and min(map(_likeness, typed, words)) >= _SAME_WORD


def _likeness(one: str, other: str) -> float:
    return SequenceMatcher(None, one, other).ratio()
