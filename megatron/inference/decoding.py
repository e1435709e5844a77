"""Autoregressive decoding of batches of prompts, and sampling of each next token."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.inference.language_model import LanguageModel, argmax, longest_first
from megatron.model import Context
from megatron.model.dropout import fold


@dataclass(frozen=True)
class Sampling:
    """Sampling settings. 0 turns one off, and with all three off decoding is greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 0.0

    @property
    def is_greedy(self) -> bool:
        return not (self.temperature or self.top_k or self.top_p)

    def choose(self, logits: Tensor, keys: Tensor) -> Tensor:
        """A token for each row of fp32 `logits`. A row's draw depends on its key alone."""
        if self.is_greedy:
            return argmax(logits)
        scores, width = self._log_probabilities(logits), logits.shape[-1]
        if not logits.is_cpu:  # picking the candidates out would stall the device
            return self._draw(scores, torch.arange(width, device=logits.device), keys)
        # All the tokens below this together lie past `top_p`, so they need no sorting.
        floor = math.log((1 - self.top_p) / width / 2) if 0 < self.top_p < 1 else -math.inf
        chosen = []
        for row, key in zip(scores, keys, strict=True):
            ids = (~(row <= floor)).nonzero()[:, 0]  # a diverged model's NaNs stay in
            chosen.append(self._draw(row[ids], ids, key))
        return torch.stack(chosen)

    def _log_probabilities(self, logits: Tensor) -> Tensor:
        if self.temperature:
            logits = (logits - logits.amax(-1, keepdim=True)) / self.temperature
        if 0 < self.top_k < logits.shape[-1]:
            least = logits.topk(self.top_k).values[:, -1:]
            logits = logits.masked_fill(logits < least, -torch.inf)
        return logits.log_softmax(-1)

    def _draw(self, scores: Tensor, ids: Tensor, keys: Tensor) -> Tensor:
        """Draw one of `ids` for each key, given their log-probabilities in `scores`."""
        if 0 < self.top_p < 1:
            ranked, places = scores.exp().sort(descending=True, stable=True)
            is_past = ranked.cumsum(-1) - ranked > self.top_p
            scores = scores.masked_fill(is_past.scatter(-1, places, is_past), -torch.inf)
        # Unlike a search through summed probabilities, the Gumbel maximum all but ignores the
        # rounding in which layouts and batch sizes differ.
        bits = fold(keys.unsqueeze(-1), ids)
        uniform = ((bits + 0.5) / 2**32).clamp_(max=1 - 2**-24)  # fp32 rounds the top ones to 1
        return ids[argmax(scores - torch.log(-torch.log1p(-uniform)))]


@dataclass(frozen=True)
class Prompt:
    """Token ids to continue, and when to stop."""

    tokens: Sequence[int]
    max_new_tokens: int
    """1 or more."""
    number: int = 0
    """The number that, with the seed, decides the random draws."""
    stop_texts: Sequence[str] = ()


@dataclass
class Continuation:
    tokens: list[int] = field(default_factory=list)
    """The new ids, without the stop token."""
    stopped: bool = False
    """Whether it reached a stop token or a stop text."""
    logits: list[list[float]] = field(default_factory=list)
    seconds: float = 0.0
    """The time that its batch took."""


def continue_prompts(
    model: LanguageModel, prompts: Sequence[Prompt], sampling: Sampling, keep_logits: bool = False
) -> list[Continuation]:
    settings = model.config.inference
    order = longest_first([len(prompt.tokens) for prompt in prompts])
    size = min(settings.inference_batch_size, -(-len(prompts) // model.mesh.data.size) or 1)
    batches = [order[start : start + size] for start in range(0, len(order), size)]
    work = partial(_continue_batch, model, sampling, keep_logits)
    return model.map_batches(work, prompts, batches, use_cache=_uses_cache(model))


def _uses_cache(model: LanguageModel) -> bool:
    """Whether every layer can decode from a state. If not, each step reruns the whole text."""
    return not model.config.inference.recompute and model.config.model.supports("decoding")


def _continue_batch(
    model: LanguageModel, sampling: Sampling, keep_logits: bool, prompts: list[Prompt]
) -> list[Continuation]:
    started = time.perf_counter()
    decoder = _Decoder(model, sampling, prompts)
    results = [Continuation() for _ in prompts]
    while count := min(_steps_left(model, prompts, results), _steps_between_reads(model.device)):
        steps = [decoder.step() for _ in range(count)]
        for tokens, logits in steps:
            for row, token in enumerate(tokens.tolist()):
                is_added = _add(token, results[row], prompts[row], model)
                if is_added and keep_logits and logits is not None:
                    results[row].logits.append(logits[row].tolist())
    for result in results:
        result.seconds = time.perf_counter() - started
    return results


def _steps_between_reads(device: torch.device) -> int:
    """How many steps to queue before reading their tokens back, which is a host sync."""
    return 1 if device.type == "cpu" else 8


def _tokens_left(result: Continuation, prompt: Prompt) -> int:
    return 0 if result.stopped else prompt.max_new_tokens - len(result.tokens)


def _steps_left(model: LanguageModel, prompts: list[Prompt], results: list[Continuation]) -> int:
    steps = max(map(_tokens_left, results, prompts))
    # Gathering weights, or an all-to-all to the experts, needs every data rank.
    if model.model.zero or model.mesh.expert.size > 1:
        return int(model.mesh.data.max_(torch.tensor(steps, device=model.device)))
    return steps


def _add(token: int, result: Continuation, prompt: Prompt, model: LanguageModel) -> bool:
    """Append the token unless the continuation has ended, and return whether it was added."""
    if not _tokens_left(result, prompt):
        return False
    if token in model.stop_tokens:
        result.stopped = True
        return False
    result.tokens.append(token)
    if prompt.stop_texts:
        text = model.tokenizer.detokenize(result.tokens)
        result.stopped = any(stop in text for stop in prompt.stop_texts)
    return True


class _Decoder:
    """The decoding of one batch. A row that has ended runs on, and its tokens are ignored."""

    def __init__(self, model: LanguageModel, sampling: Sampling, prompts: list[Prompt]) -> None:
        self._model = model
        self._sampling = sampling
        self._uses_cache = _uses_cache(model)
        self._steps = 0
        self._longest = max(len(prompt.tokens) for prompt in prompts)
        limits = model.config.model.short_contexts
        self._restarts = {0} | {n + 1 - len(prompt.tokens) for n in limits for prompt in prompts}
        """The steps that fill the cache: the first, and those where a row's angles all change."""
        width = max(len(prompt.tokens) + prompt.max_new_tokens for prompt in prompts)
        tokens = model.padded([prompt.tokens for prompt in prompts])
        self._tokens = F.pad(tokens, (0, width - self._longest))
        column = partial(torch.tensor, device=model.device)
        self._positions = column([[len(prompt.tokens) - 1] for prompt in prompts])
        """The position of each row's newest token."""
        seed = model.config.training.seed
        self._keys = column([fold(seed, prompt.number) for prompt in prompts])

    def step(self) -> tuple[Tensor, Tensor | None]:
        """Each row's next token and, on the last stage, the logits that it was chosen from."""
        model, mesh, context = self._model.model, self._model.mesh, self._context()
        # Inference mode makes each call cheaper. Gloo's threads and ZeRO cannot write its tensors.
        with torch.inference_mode(context.continues and mesh.world.size == 1 and not model.zero):
            logits = model.forward(context)
        if logits is None:
            chosen = torch.empty_like(self._keys)
        else:
            logits = self._gather_logits(logits.flatten(0, -2))
            keys = self._keys if self._sampling.is_greedy else fold(self._keys, self._steps)
            chosen = self._sampling.choose(logits, keys)
            mesh.tensor.broadcast_(chosen, 0)  # a GPU's running sums differ from call to call
        mesh.pipe.broadcast_(chosen, mesh.head_rank)
        # A row at the length limit stays there while others go on.
        self._positions = (self._positions + 1).clamp_(max=self._tokens.shape[1] - 1)
        self._tokens.scatter_(1, self._positions, chosen.unsqueeze(1))
        self._steps += 1
        return chosen, logits

    def _context(self) -> Context:
        positions = self._positions
        if self._uses_cache and self._steps not in self._restarts:
            return Context(self._tokens.gather(1, positions), positions=positions)
        tokens = self._tokens[:, : self._longest + self._steps]
        row_starts = torch.arange(len(tokens), device=tokens.device) * tokens.shape[1]
        newest = positions.flatten()
        return Context(tokens, lengths=newest + 1, select=row_starts + newest)

    def _gather_logits(self, own_logits: Tensor) -> Tensor:
        """All tensor ranks' logits, without those of the embedding's padding rows."""
        model, logits = self._model, own_logits.float()
        if model.mesh.tensor.size > 1:
            margins = model.own_ids.start, model.model.vocab_size - model.own_ids.stop
            logits = model.mesh.tensor.sum_(F.pad(logits, margins))
        return logits[:, : model.tokenizer.vocab_size]
