"""The adapter to lm-eval's model interface. This module imports lm-eval, which is optional."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from megatron.inference.decoding import Prompt, Sampling, continue_prompts
from megatron.inference.language_model import Leader
from megatron.inference.scoring import Score, score_continuations
from megatron.tokenizer.huggingface import HuggingFaceTokenizer, token_named

_DEFAULT_NEW_TOKENS = 128


class LmEvalAdapter(TemplateLM):
    """An lm-eval model on rank 0, which distributes lm-eval's requests over all ranks."""

    def __init__(self, leader: Leader) -> None:
        super().__init__()
        self._leader = leader
        self._tokenizer = leader.model.tokenizer
        self.max_length = leader.model.config.model.max_position_embeddings
        # lm-eval tokenizes a question again after each of its answers.
        self._tokenize_prompt = lru_cache(maxsize=2)(self._tokenizer.tokenize_prompt)

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.eod

    @property
    def prefix_token_id(self) -> int:
        """The token before a text that has no context: BOS, where there is one."""
        tokenizer = self._tokenizer
        if added := tokenizer.leading_ids:
            return added[0]
        settings = tokenizer.settings if isinstance(tokenizer, HuggingFaceTokenizer) else {}
        bos = token_named(settings, "bos_token")
        return tokenizer.tokenize_plain(bos)[-1] if bos else tokenizer.eod

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        """Tokenize without an end token: a context and its continuation are one text."""
        if add_special_tokens is False:
            return self._tokenizer.tokenize_plain(string)
        return self._tokenize_prompt(string)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[object, list[int], list[int]]], **_: Any
    ) -> list[Score]:
        pairs = [(context or [self.prefix_token_id], ending) for _, context, ending in requests]
        return self._leader.on_all_ranks(score_continuations, pairs)

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        texts = [self._windows(request.args[0]) for request in requests]
        pairs = [window for windows in texts for window in windows]
        scores = iter(self._leader.on_all_ranks(score_continuations, pairs))
        return [
            sum(score.log_probability for score in islice(scores, len(windows)))
            for windows in texts
        ]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        groups: dict[Sampling, list[Prompt]] = defaultdict(list)
        for number, (context, options) in enumerate(request.args for request in requests):
            options = normalize_gen_kwargs(options, _DEFAULT_NEW_TOKENS)
            groups[_sampling(options)].append(self._prompt(context, number, options))
        texts = [""] * len(requests)
        for sampling, prompts in groups.items():
            results = self._leader.on_all_ranks(continue_prompts, prompts, sampling)
            for prompt, result in zip(prompts, results, strict=True):
                text = self._tokenizer.detokenize(result.tokens)
                texts[prompt.number] = postprocess_generated_text(text, prompt.stop_texts, None)
        return texts

    def _windows(self, text: str) -> list[tuple[list[int], list[int]]]:
        tokens = self.tok_encode(text)
        windows = get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, 1)
        return [make_disjoint_window(window) for window in windows]

    def _prompt(self, context: str, number: int, options: dict[str, Any]) -> Prompt:
        asked = options["max_gen_toks"]
        # A task may ask a short model for more than it can hold. The context then gets half.
        kept = self.max_length - asked if asked < self.max_length else -(-self.max_length // 2)
        tokens = self.tok_encode(context)[-kept:] or [self.prefix_token_id]
        stop_texts = [text for text in options["until"] if text]
        return Prompt(tokens, min(asked, self.max_length - len(tokens)), number, stop_texts)


def _sampling(options: dict[str, Any]) -> Sampling:
    if not options["do_sample"]:
        return Sampling()
    temperature = float(options.get("temperature") or 1)
    return Sampling(temperature, options.get("top_k") or 0, options.get("top_p") or 0.0)
