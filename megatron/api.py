"""A trained model in a notebook or a script, with no launcher and no process group."""

import copy
import secrets
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron.config import ParallelConfig, Settings
from megatron.config.parsing.reader import read_files
from megatron.errors import UserError
from megatron.inference.generation import Sample, generate_samples, samples_after
from megatron.inference.language_model import LanguageModel
from megatron.inference.loading import StoredModel, require_task
from megatron.inference.prediction import (
    NOT_FINITE,
    Prediction,
    embeddings,
    encoder_for,
    likelihoods,
    predictions_for,
)
from megatron.tasks import Record
from megatron.tokenizer.chat import ChatTemplate, end_of_turn_ids
from megatron.tokenizer.messages import Message

Texts = str | Iterable[str]

_SAMPLING_KEYS = ("maximum_tokens", "temperature", "top_k", "top_p", "seed")


def load(checkpoint: str | Path, configs: Iterable[str | Path] = (), **keys: Any) -> "Model":
    """Load a trained model into this process.

    The model goes to the current GPU if it fits there. Otherwise its blocks are spread over the
    GPUs with the most free memory. Any parallel layout in the config is ignored.

    :param checkpoint: A deepy or GPT-NeoX checkpoint, or a Hugging Face folder or model name.
    :param configs: YAML config files. A GPT-NeoX checkpoint may need its own, to describe the
        model and the tokenizer.
    :param keys: Any config keys, such as `precision="bf16"`, `device="cpu"` or `iteration=1000`.
    :raises megatron.errors.UserError: If the checkpoint is missing, does not match the config, or
        has weights that are not finite.
    """
    files = [configs] if isinstance(configs, str | Path) else configs
    settings = read_files(map(Path, files), overriding=Settings().updated(keys, "load()"))
    own = ParallelConfig.ONE_PROCESS | {"load": str(checkpoint), "save": None}
    return Model(StoredModel.find(settings.updated(own, "load()"), any_task=True).load_in_process())


class Model:
    """A model that `load` returns, with its `config` and `tokenizer` as attributes.

    Given one string, a method returns one result. Given several strings, it runs them in batches
    and returns the results in the same order. A text that is cut to `seq_length` causes a warning.
    Bad input, or an output that is not finite, raises `megatron.errors.UserError`.
    """

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self.config, self.tokenizer = model.config, model.tokenizer

    def generate(self, prompts: Texts, **sampling: Any) -> Any:
        """Generate the text that follows each prompt.

        :param prompts: The texts to continue. An empty prompt starts a new document.
        :param sampling: The config keys `maximum_tokens`, `temperature`, `top_k`, `top_p` and
            `seed`. Decoding is greedy by default. Without a `seed`, each call samples differently.
        :returns: A string for each prompt, without the prompt and the stop token.
        """
        model = self._sampling(sampling)
        return self._each(prompts, lambda texts: _texts_of(generate_samples(model, texts)))

    def chat(
        self,
        messages: str | Sequence[Message],
        tools: Sequence[dict[str, Any]] | None = None,
        **sampling: Any,
    ) -> str:
        """Generate the assistant's next message, using the tokenizer's chat template.

        :param messages: One conversation as a list of `{"role": ..., "content": ...}`, or a string,
            which is taken as a single message from the user.
        :param tools: The JSON schemas of the tools that the template should describe to the model.
        :param sampling: The same keys as for `generate`.
        :returns: The text of the answer, up to the template's end-of-turn token.
        """
        model = self._sampling(sampling)
        model.stop_tokens = model.stop_tokens | set(end_of_turn_ids(self.tokenizer))
        listed = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        try:
            ids = ChatTemplate(self.tokenizer).prompt(list(listed), tools)
        except ValueError as error:
            raise UserError(str(error)) from None
        return _texts_of(samples_after(model, [""], [ids or [self.tokenizer.eod]]))[0]

    def score(self, texts: Texts, prompt: str | None = None) -> Any:
        """Compute the log-probability that a language model gives each text.

        :param texts: The texts to score. Without a prompt, the first token is not scored.
        :param prompt: A text that comes before each of `texts` and is not scored. Nothing is put
            between the two, so start each text with its own space. Each scored token sees at most
            `max_position_embeddings` earlier tokens.
        :returns: A dict for each text. `log_probability` is the sum over the scored tokens, in
            nats, and `tokens` is their number.
        """
        require_task(self.config, "lm", "score needs")
        if not prompt:
            return self._each(texts, self._predict)
        return self._each(texts, lambda endings: self._score_after(prompt, endings))

    def classify(self, texts: Texts) -> Any:
        """Run a fine-tuned classifier, regression model or reward model on each text.

        :returns: A dict for each text, as `deepy predict` writes it. A classifier gives `label`, or
            `labels` if several may apply, and each label's probability in `scores`. A regression
            model gives `value` or `values`, and a reward model gives `reward`.
        """
        require_task(self.config, "classification", "classify needs")
        return self._each(texts, self._predict)

    def embed(self, texts: Texts) -> Tensor:
        """Embed each text as the final hidden state of its last token, scaled to unit length.

        This works with a model of any task.

        :returns: An fp32 tensor on the CPU. Its shape is `[hidden_size]` for one string, and
            otherwise `[texts, hidden_size]`.
        """
        return self._each(texts, self._embed)

    def _each(self, texts: Texts, work: Callable[[list[str]], Any]) -> Any:
        listed = [texts] if isinstance(texts, str) else list(texts)
        for number, text in enumerate(listed):
            if not isinstance(text, str):
                raise UserError(f"text {number} is {text!r:.40}, not a string")
        with torch.accelerator.device_index(self._model.device.index):
            results = work(listed)
        return results[0] if isinstance(texts, str) else results

    def _sampling(self, keys: dict[str, Any]) -> LanguageModel:
        require_task(self.config, "lm", "generation needs")
        if unknown := keys.keys() - _SAMPLING_KEYS:
            raise UserError(f"unknown option {min(unknown)}. Use {', '.join(_SAMPLING_KEYS)}.")
        model = copy.copy(self._model)
        model.config = self.config.updated(**{"seed": 1 + secrets.randbits(31)} | keys)
        return model

    def _encode(self, texts: list[str]) -> list[list[int]]:
        encoder = encoder_for(self._model)
        key = self.config.task.text_key
        records = [Record(f"text {number}", {key: text}) for number, text in enumerate(texts)]
        sequences = [ids for [ids] in encoder.sequences(records)]
        if encoder.cut:
            limit = self.config.seq_length
            warnings.warn(f"{encoder.cut:,} texts were cut to seq_length ({limit:,})", stacklevel=5)
        return sequences

    def _predict(self, texts: list[str]) -> list[Prediction]:
        return _finite(predictions_for(self._model, self._encode(texts))) if texts else []

    def _score_after(self, prompt: str, endings: list[str]) -> list[Prediction]:
        """Score each ending after the prompt, including any token that spans the boundary."""
        start, pairs = self.tokenizer.tokenize_prompt(prompt), []
        for ending in endings:
            ids = self.tokenizer.tokenize_prompt(prompt + ending)
            shared = min(len(start), len(ids))
            while ids[:shared] != start[:shared]:
                shared -= 1
            pairs.append((ids[:shared] or [self.tokenizer.eod], ids[shared:]))
        return _finite(likelihoods(self._model, pairs))

    def _embed(self, texts: list[str]) -> Tensor:
        if not texts:
            return torch.empty(0, self.config.model.hidden_size)
        vectors = embeddings(self._model.model, self._encode(texts))
        _finite(vectors.isfinite().all(1).tolist())
        return vectors


def _finite(results: list[Any]) -> list[Any]:
    for number, result in enumerate(results):
        if not result:
            raise UserError(f"text {number}: {NOT_FINITE}")
    return results


def _texts_of(samples: list[Sample]) -> list[str]:
    for number, sample in enumerate(samples):
        if sample["message"]:
            warnings.warn(f"prompt {number}: {sample['message']}", stacklevel=2)
    return [sample["text"] or "" for sample in samples]
