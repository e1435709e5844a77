import multiprocessing
import os
import shutil
import time
from pathlib import Path
from unittest.mock import Mock, patch

import numpy as np
import pytest

from megatron.data import Samples, source
from megatron.data.cache import ArrayCache
from megatron.data.packing.windows import PackedEpochs
from tests.data.helpers import VOCAB_SIZE, make_plan, numbered_documents, read, write

LENGTHS = [3, 5, 2, 4, 9, 1, 4, 3, 2, 8] * 10


@pytest.fixture
def prefix(tmp_path):
    return write(tmp_path / "data" / "a", numbered_documents(LENGTHS))


def test_a_second_start_builds_nothing(prefix, monkeypatch):
    monkeypatch.setattr(source, "CACHED_EPOCH_ENTRIES", 0)
    plan = make_plan(data_path=prefix)
    first = read(plan, range(300))
    with patch.object(PackedEpochs, "build_epoch", side_effect=AssertionError):
        assert read(plan, range(300)) == first


@pytest.mark.parametrize(
    "pattern", ["*_shuffle_idx.npy", "*_doc_idx.npy", "*_end_idx.npy", "*.json"]
)
@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[: len(content) // 2].ljust(len(content), b"\0"),
        lambda content: content[: len(content) // 2],
        lambda content: b"",
        lambda content: content.replace(b"}", b" ", 1),
    ],
    ids=["zeroed", "cut short", "empty", "broken header"],
)
def test_a_corrupt_cache_is_rebuilt(prefix, tmp_path, pattern, damage):
    plan = make_plan(data_path=prefix)
    first = read(plan, range(100))
    (path,) = (tmp_path / "data" / "index_cache").glob(pattern)
    intact = path.read_bytes()
    path.write_bytes(damage(intact))
    assert read(plan, range(100)) == first
    assert path.read_bytes() == intact


def test_no_order_is_taken_for_another(prefix, tmp_path):
    other = write(tmp_path / "data" / "b", numbered_documents(LENGTHS[::-1]))
    changes = [
        {},
        {"split": "1,1"},
        {"seed": 7},
        {"seq_length": 5},
        {"sample_order": "neox"},
        {"sample_order": "neox", "train_iters": 200},
        {"data_path": other},
        {"pack_impl": "unpacked"},
        {"pack_impl": "unpacked", "allow_chopped": False},
    ]
    for number, change in enumerate(changes):
        keys = {"data_path": prefix, **change}
        alone = make_plan(**keys, data_cache_path=str(tmp_path / str(number)))
        assert read(make_plan(**keys), range(20)) == read(alone, range(20)), change


def test_hosts_with_their_own_copies_agree(prefix, tmp_path):
    shutil.copytree(tmp_path / "data", tmp_path / "host")
    here = make_plan(data_path=prefix, use_shared_fs=False)
    there = make_plan(data_path=str(tmp_path / "host" / "a"), use_shared_fs=False)
    assert read(here, range(100)) == read(there, range(100))


def test_without_a_writable_folder(prefix, tmp_path, monkeypatch, caplog):
    expected = read(make_plan(data_path=prefix, data_cache_path=str(tmp_path / "c")), range(20))
    # A file in the folder's place stops even root, which permissions would not.
    (tmp_path / "data" / "index_cache").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    assert read(make_plan(data_path=prefix), range(20)) == expected
    assert list((tmp_path / "home" / "deepy").rglob("*_shuffle_idx.npy"))
    monkeypatch.setenv("XDG_CACHE_HOME", f"{prefix}.bin")
    assert read(make_plan(data_path=prefix), range(20)) == expected
    assert "set data_cache_path" in caplog.text


def _start_a_job(plan, barrier, log):
    """The first samples, and a line in `log` for each order that this process built."""
    build_order = PackedEpochs.build_order

    def noted(packing, *arguments):
        with log.open("a") as file:
            print(packing.corpus.file.prefix, file=file)
        time.sleep(0.05)
        return build_order(packing, *arguments)

    barrier.wait()
    with patch.object(PackedEpochs, "build_order", noted):
        Samples(plan, "train", VOCAB_SIZE).prepare(0)
        return read(plan, range(20))


def test_jobs_that_start_at_once_build_each_order_once(tmp_path):
    prefixes = [write(tmp_path / str(i), numbered_documents(LENGTHS, 1000 * i)) for i in range(5)]
    plan, log = make_plan(train_data_paths=prefixes), tmp_path / "builds"
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(3) as jobs:
        results = jobs.starmap(_start_a_job, [(plan, manager.Barrier(3), log)] * 3, chunksize=1)
    assert sorted(log.read_text().split()) == prefixes
    alone = make_plan(train_data_paths=prefixes, data_cache_path=str(tmp_path / "alone"))
    assert results == [read(alone, range(20))] * 3


def _inodes(folder):
    return {path.name: path.stat().st_ino for path in folder.iterdir()}


def test_a_host_that_remembers_a_name_as_absent_does_not_build_again(tmp_path):
    """As an NFS client does, which looked for the JSON file before another host wrote it."""
    build = Mock(return_value={"a": np.arange(9)})
    ArrayCache(tmp_path).get("x", 1, build)
    inodes = _inodes(tmp_path)
    with patch.object(Path, "read_bytes", side_effect=FileNotFoundError):
        assert ArrayCache(tmp_path).get("x", 1, build)["a"].tolist() == list(range(9))
    assert build.call_count == 1
    assert _inodes(tmp_path) == inodes


@pytest.mark.parametrize("link", [os.link, Mock(side_effect=PermissionError)])
def test_a_file_that_is_right_is_never_replaced(tmp_path, link):
    """Neither beside a corrupt one, nor by a host that built at the same time for lack of locks."""
    arrays, cache = {"a": np.arange(9), "b": np.arange(5)}, ArrayCache(tmp_path)
    inodes = {}

    def build_while_another_host_stores():
        cache.get("x", 1, lambda: arrays)
        inodes.update(_inodes(tmp_path))
        return arrays

    with patch("fcntl.flock", side_effect=OSError), patch("os.link", link):
        cache.get("x", 1, build_while_another_host_stores)
        assert _inodes(tmp_path) == inodes
        (corrupt,) = tmp_path.glob("*_b_idx.npy")
        corrupt.write_bytes(b"")
        assert cache.get("x", 1, lambda: arrays)["b"].tolist() == list(range(5))
    assert {name for name, _ in _inodes(tmp_path).items() - inodes.items()} == {corrupt.name}
