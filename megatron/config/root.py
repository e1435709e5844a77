"""The whole config: flat keys sorted into their sections, and checked."""

import math
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar, get_type_hints

from pydantic import ValidationError

from megatron.config.checkpoint import CheckpointConfig
from megatron.config.commands.bench import BenchConfig
from megatron.config.commands.inference import InferenceConfig
from megatron.config.data import DataConfig, TokenizerConfig
from megatron.config.engine_limits import check_engine
from megatron.config.guards import GuardConfig
from megatron.config.kernels import KernelConfig
from megatron.config.launch import LaunchConfig
from megatron.config.lora import LoraConfig, check_lora
from megatron.config.model import ModelConfig
from megatron.config.optim import OptimConfig
from megatron.config.parallel import ParallelConfig
from megatron.config.parsing import neox_keys
from megatron.config.parsing.hints import advice_for
from megatron.config.parsing.reader import Settings
from megatron.config.parsing.secrets import FREE_FORM_KEYS, as_stored, without_secrets
from megatron.config.precision import PrecisionConfig, short_name
from megatron.config.reporting import ReportingConfig
from megatron.config.section import Section, admitted, require
from megatron.config.task import TaskConfig
from megatron.config.training import TrainingConfig
from megatron.errors import UserError

_MOST_PROBLEMS = 50
_SectionT = TypeVar("_SectionT", bound=Section)


@dataclass(frozen=True)
class Config:
    model: ModelConfig
    tokenizer: TokenizerConfig
    data: DataConfig
    task: TaskConfig
    training: TrainingConfig
    lora: LoraConfig
    optim: OptimConfig
    precision: PrecisionConfig
    parallel: ParallelConfig
    kernels: KernelConfig
    checkpoint: CheckpointConfig
    guards: GuardConfig
    reporting: ReportingConfig
    inference: InferenceConfig
    bench: BenchConfig
    launch: LaunchConfig
    settings: Settings
    """What the sections were built from."""

    @classmethod
    def from_settings(cls, settings: Settings) -> "Config":
        settings = lift_nested_aliases(settings)
        config = cls(**_build_sections(settings, SECTIONS), settings=settings)
        try:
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
        """Every key that has an effect, with its value or default, as JSON types. No secrets."""
        return {
            key: as_stored(section, key, value)
            for name, section in SECTIONS.items()
            for key, value in getattr(self, name).model_dump(mode="json").items()
        } | {"seq_length": self.seq_length}

    def keys_without_effect(self) -> list[str]:
        given = {key: value for key, value in self.settings.values.items() if value is not None}
        keys = [key for key in given if key in neox_keys.WITHOUT_EFFECT and given[key] != {}]
        sent = self.precision.communication_data_type
        in_use = self.precision.gradients(self.parallel.zero_optimization.stage)
        if sent and short_name(sent) != in_use:
            keys.append("communication_data_type")
        hands_on = self.parallel.engine == "deepspeed"
        for name in SECTIONS:
            for key, value in getattr(self, name):
                if isinstance(value, Section) and not (key == "zero_optimization" and hands_on):
                    keys += [f"{key}.{entry}" for entry in value.model_extra or ()]
        return sorted(keys)

    def _check_across_sections(self) -> None:
        model, parallel = self.model, self.parallel
        parallel.check_fits(model)
        check_engine(self)
        check_lora(self)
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
        sharers = {"context_parallel_size": parallel.context_parallel_size}
        if parallel.sequence_parallel:
            sharers["with sequence_parallel, model_parallel_size"] = parallel.tensor
        require(
            length_factor % math.prod(sharers.values()) == 0,
            " times, ".join(f"{name} ({size})" for name, size in sharers.items() if size > 1)
            + f" must divide seq_length ({self.seq_length}) and every length of a curriculum",
        )
        require(
            not model.is_sparse or self.seq_length % model.sparsity_config.block == 0,
            f"the block of sparsity_config ({model.sparsity_config.block}) must divide "
            f"seq_length ({self.seq_length})",
        )


SECTIONS: dict[str, type[Section]] = {
    name: kind for name, kind in get_type_hints(Config).items() if issubclass(kind, Section)
}
SECTION_OF_KEY = {key: name for name, kind in SECTIONS.items() for key in kind.model_fields}
TEXT_KEYS = {
    key
    for kind in SECTIONS.values()
    for key, field in kind.model_fields.items()
    if str in admitted(field.annotation)
}


def check_before_loading(settings: Settings) -> None:
    """All that can be checked before a checkpoint has supplied the model."""
    _build_sections(lift_nested_aliases(settings), SECTIONS.keys() - {"model", "task", "lora"})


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
    """One section, from the keys that belong to it."""
    values = {key: value for key, value in settings.values.items() if key in section.model_fields}
    try:
        return section(**values)
    except ValidationError as error:
        problems = [
            _describe(dict(problem), settings) for problem in error.errors()[:_MOST_PROBLEMS]
        ]
        raise UserError("\n".join(problems)) from None


def lift_nested_aliases(settings: Settings) -> Settings:
    """Move them out of their blocks, so that a later override of the top-level key holds."""
    for (block, entry), key in neox_keys.NESTED_ALIASES.items():
        nested = settings.values.get(block)
        if isinstance(nested, dict) and entry in nested:
            rest = {name: value for name, value in nested.items() if name != entry}
            settings = settings.updated({key: nested[entry], block: rest}, settings.origins[block])
    return settings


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
    if not problem["loc"]:
        return _with_origins(message, settings)
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"{key} is required, and no config file sets it"
    origin = settings.origins[problem["loc"][0]]
    if problem["type"] == "extra_forbidden":
        return f"{origin}: unknown key {key}. docs/config-keys.md lists the keys."
    if message.startswith(key):
        return f"{origin}: {message}"
    hidden = without_secrets(problem["input"])
    is_free_form = problem["loc"][0] in FREE_FORM_KEYS or key == "optimizer.params"
    is_free_form |= isinstance(hidden, dict)
    shown = "" if is_free_form else f" is {hidden!r:.80}"
    return f"{origin}: {key}{shown}: {message[0].lower()}{message[1:]}"


def _with_origins(message: str, settings: Settings) -> str:
    """Append where each key that the message names was set."""
    words = dict.fromkeys(re.findall(r"\w+", message))
    places = [f"{word}: {settings.origins[word]}" for word in words if word in settings.origins]
    return f"{message} [{'; '.join(places)}]" if places else message
