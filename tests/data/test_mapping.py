"""Blends of more files than a process may have open, or mapped."""

import resource
from pathlib import Path

import numpy as np
import pytest

from megatron.data import Samples, mapping
from megatron.errors import UserError
from tests.data.helpers import VOCAB_SIZE, make_plan, write
from tests.support.harness import run_ranks

FILES = 100


@pytest.fixture(scope="module")
def prefixes(tmp_path_factory):
    """Large enough that indexes and orders are mapped. Each file's tokens are its number."""
    folder = tmp_path_factory.mktemp("blend")
    return [write(folder / str(number), np.full((1100, 4), number)) for number in range(FILES)]


def first_tokens(prefixes):
    samples = Samples(make_plan(train_data_paths=prefixes), "train", VOCAB_SIZE)
    return samples, samples.read(np.arange(FILES)).tokens[:, 0].tolist()


def _read_with_few_open_files(prefixes):
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    return first_tokens(prefixes)[1]


def test_a_blend_of_more_files_than_the_hard_limit_on_open_files(prefixes):
    assert run_ranks(1, _read_with_few_open_files, prefixes) == [list(range(FILES))]


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of maps")
def test_a_blend_stays_within_the_limit_on_maps(prefixes, monkeypatch):
    def maps():
        return Path("/proc/self/maps").read_text().count(str(Path(prefixes[0]).parent))

    monkeypatch.setattr(mapping, "_mappings", mapping.WeakSet())
    monkeypatch.setattr(mapping, "map_limit", lambda: 2 * FILES)
    samples, tokens = first_tokens(prefixes)
    assert tokens == list(range(FILES)) and FILES <= maps() < 2 * FILES
    with pytest.raises(UserError, match=r"vm\.max_map_count"):
        first_tokens(prefixes)
    del samples
