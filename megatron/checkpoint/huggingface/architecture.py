"""The model that a config.json describes, whether or not its weights exist."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError

from megatron.checkpoint.huggingface.config_rules import Keys
from megatron.checkpoint.huggingface.family import LAYER_KEYS, Family
from megatron.checkpoint.huggingface.model_folder import CONFIG_FILE, ModelFolder
from megatron.config import CheckpointConfig, ModelConfig, Settings, TokenizerConfig, build_section
from megatron.config.section import require
from megatron.errors import UserError
from megatron.storage.hub_names import is_hub_name
from megatron.tokenizer.huggingface import has_tokenizer

_LONGEST_DEFAULT_SEQUENCE = 4096
_USUAL_STD = 0.02
# Weights of the balancing loss, as `router_aux_loss_coef` counts it.
_USUAL_BALANCING, _STRONGEST_BALANCING = 0.01, 0.1


class Architecture:
    """A config.json, translated to deepy's keys."""

    def __init__(self, folder: ModelFolder, file: str = CONFIG_FILE) -> None:
        self.folder, self.origin = folder, f"{folder.location}/{file}"
        theirs = folder.read_json(file)
        with self.refusing():
            self.family = _family_of(theirs.get("model_type"))
            self.their_config = theirs = self.family.text_config(theirs)
            self.keys = self.family.read_config(theirs)
            self.vocab_size: int = theirs.get("vocab_size", self.family.default_vocab_size)
            require(
                isinstance(self.vocab_size, int) and self.vocab_size > 0,
                "vocab_size must be a whole number above 0",
            )
        self.tokenizer: TokenizerConfig | None = None
        if file == CONFIG_FILE and has_tokenizer(folder.path):
            tokenizer = TokenizerConfig(tokenizer_type="HFTokenizer", vocab_file=".")
            self.tokenizer = tokenizer.inside(folder.path)

    @classmethod
    def at(cls, location: str) -> "Architecture":
        """Open what `hf_config` names: a file, a model's folder, or a model on the Hub."""
        path = Path(location)
        if path.is_file():
            return cls(ModelFolder(str(path.parent)), path.name)
        if path.is_dir() or (is_hub_name(location) and path.suffix.lower() != ".json"):
            return cls(ModelFolder(location))
        raise UserError(
            f"hf_config: there is nothing at {location}. Name a {CONFIG_FILE}, its folder, or a "
            "model on the Hugging Face Hub."
        )

    @contextmanager
    def refusing(self) -> Iterator[None]:
        """Turn a rule's complaint about the file into a `UserError`."""
        try:
            yield
        except (ValueError, TypeError, ArithmeticError) as error:
            reason = str(error)
            if isinstance(error, ValidationError):
                first = error.errors()[0]
                reason = f"{'.'.join(['rope_scaling', *map(str, first['loc'])])}: {first['msg']}"
            raise UserError(
                f"{self.origin}: {reason}. docs/reference/huggingface.md lists the supported "
                "models."
            ) from None

    def filling(self, settings: Settings) -> Settings:
        """The settings, with what pretraining this model needs wherever they leave a key unset."""
        model = build_section(ModelConfig, Settings().updated(self.keys, self.origin))
        length = settings.values.get("max_position_embeddings") or model.max_position_embeddings
        keys = model.model_dump(mode="json", exclude_unset=True) | _balancing(model)
        keys |= _first_layers(keys, settings.values.get("num_layers"))
        keys["export_architecture"] = self.family.type
        if std := self.their_config.get("initializer_range"):
            # Mamba-2's and Granite 4's files say 0.1, at which a wide model's logits start huge.
            most = max(_USUAL_STD, model.hidden_size**-0.5)
            keys["init_method_std"] = min(std, most) if isinstance(std, int | float) else std
        if isinstance(length, int) and length > _LONGEST_DEFAULT_SEQUENCE:
            keys["seq_length"] = _LONGEST_DEFAULT_SEQUENCE
        if self.tokenizer and not any(map(settings.values.get, TokenizerConfig.model_fields)):
            keys |= self.tokenizer.model_dump()
        return settings.with_defaults(keys, self.origin)


def with_hf_config(settings: Settings) -> Settings:
    """The settings, with the keys of the model that `hf_config` names, if it names one."""
    if not (location := build_section(CheckpointConfig, settings).hf_config):
        return settings
    settings.load_plugins()  # which may register its family
    return Architecture.at(location).filling(settings)


def _first_layers(keys: Keys, count: object) -> Keys:
    """The keys that list layers, cut to the `num_layers` that a config sets."""
    if not isinstance(count, int) or count < 1:
        return {}
    cut = {key: keys[key][:count] for key in LAYER_KEYS if isinstance(keys.get(key), list)}
    if dense := keys.get("moe_dense_layers"):
        cut["moe_dense_layers"] = [index for index in dense if index < count]
    return cut


def _balancing(model: ModelConfig) -> Keys:
    """A balancing loss, for experts that have no balancing bias and no usable weight for it."""
    if not model.is_moe or model.moe_balancing_bias:
        return {}
    unit = model.moe_top_k / (model.num_layers - len(model.dense_layers))
    is_usable = 0 < model.moe_aux_loss_coeff <= _STRONGEST_BALANCING * unit
    return {} if is_usable else {"moe_aux_loss_coeff": _USUAL_BALANCING * unit}


def _family_of(model_type: object) -> Family:
    families = {
        name: family
        for family in Family.registered().values()
        for name in filter(None, [family.model_type, family.multimodal_type])
    }
    require(
        model_type in families,
        f"model_type is {model_type!r:.80}, and not one of {', '.join(families)}. A family in "
        "plugins can add it",
    )
    return families[str(model_type)]
