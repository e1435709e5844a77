"""GPT-NeoX's preference data: token, label and reward files that are aligned by document."""

from collections.abc import Callable, Iterator
from itertools import zip_longest
from pathlib import Path

import numpy as np

from megatron.config import Config
from megatron.config.data import SplitName
from megatron.data.files.token_file import TokenFile
from megatron.errors import UserError
from megatron.storage.paths import is_url
from megatron.tasks.preferences.examples import Preference
from megatron.tasks.preferences.records import Answered

Check = Callable[[TokenFile], None]
"""Refuses a token file that is not for the run's tokenizer."""


def names_token_files(config: Config) -> bool:
    return bool(config.task.pos_train_data_paths or config.task.train_reward_data_paths)


def token_files(
    config: Config, split: SplitName, check: Check
) -> list[tuple[Path, Iterator[Preference]]]:
    """Each of a split's sources, with its examples."""
    keys, paths = config.task, config.data.paths(split)
    if keys.pos_train_data_paths:
        if paths:
            raise UserError(f"{split}_data_paths and pos_train_data_paths exclude each other")
        sides = zip_longest(*keys.paired_paths(split), *keys.paired_paths(split, "_label"))
        return [(Path(each[0]), _pairs(each[:2], each[2:], config, check)) for each in sides]
    if len(rewards := keys.reward_paths(split)) != len(paths):
        raise UserError(f"{split}_reward_data_paths needs an entry for each of {split}_data_paths")
    if urls := list(filter(is_url, paths + config.data.label_paths(split))):
        raise UserError(f"{urls[0]}: token files with rewards must be on a disk. Copy them there")
    sources = zip_longest(paths, config.data.label_paths(split), rewards)
    return [(Path(each[0]), _rewarded(*each, check)) for each in sources]


def _pairs(
    prefixes: tuple[str, ...], labels: tuple[str | None, ...], config: Config, check: Check
) -> Iterator[Preference]:
    chosen = TokenFile(prefixes[0])
    files = [chosen, _aligned(prefixes[1], chosen)]
    sides = [_answers(file, prefix, check) for file, prefix in zip(files, labels, strict=True)]
    name = config.task.precompute_model_name
    references = [_aligned(f"{prefix}_{name}", chosen) for prefix in prefixes if name]
    for document, pair in enumerate(zip(*sides, strict=True)):
        answers = list(pair if config.task.objective.has_lm_head else map(_until_reward, pair))
        for file, answer in zip(references, answers, strict=False):
            if file.lengths[document] < min(len(answer.tokens) - 1, config.seq_length):
                raise UserError(
                    f"{_place(file, document)}: there are fewer log-probabilities than tokens. "
                    "Remove precompute_model_name, and the run computes them itself"
                )
        given = [file[document] for file in references]
        yield Preference(_place(chosen, document), answers, reference=given or None)


def _rewarded(prefix: str, labels: str | None, rewards: str, check: Check) -> Iterator[Preference]:
    file = TokenFile(prefix)
    reward_file = _aligned(rewards, file)
    for document, answer in enumerate(_answers(file, labels, check)):
        if (reward := reward_file[document].tolist()) not in ([1], [-1]):
            place = _place(reward_file, document)
            raise UserError(f"{place}: the reward is {reward!s:.40}, not 1 or -1. Correct it")
        yield Preference(_place(file, document), [answer], reward[0] > 0)


def _answers(file: TokenFile, label_prefix: str | None, check: Check) -> Iterator[Answered]:
    """Each document. Without labels all its tokens are scored."""
    check(file)
    label_file = _aligned(label_prefix, file) if label_prefix else file
    for document in range(len(file)):
        tokens, labels = file[document], label_file[document]
        is_scored = labels >= 0
        if len(labels) != len(tokens) or (labels != tokens)[is_scored].any():
            raise UserError(
                f"{_place(label_file, document)}: these are not the labels of {file.prefix}. A "
                "label is the token in the same place, or -100 where that is not scored"
            )
        yield Answered(tokens, is_scored)


def _until_reward(answer: Answered) -> Answered:
    """Cut a document where its reward is read: before a single label, or at the last of several."""
    labelled = np.flatnonzero(answer.is_scored)
    if len(labelled) == 1:
        return Answered(answer.tokens[: labelled[0]], np.ones(labelled[0], bool))
    return answer.first(labelled[-1] + 1) if len(labelled) else answer


def _aligned(prefix: str, first: TokenFile) -> TokenFile:
    file = TokenFile(prefix)
    if len(file) != len(first):
        raise UserError(
            f"{prefix} has {len(file):,} documents, and {first.prefix} has {len(first):,}. "
            "List files that belong together in the same order"
        )
    return file


def _place(file: TokenFile, document: int) -> str:
    return f"{file.prefix}, document {document}"
