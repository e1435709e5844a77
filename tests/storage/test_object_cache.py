import multiprocessing
import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import fsspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.errors import UserError
from megatron.storage import objects
from megatron.storage.object_cache import ObjectCache

KEYS = [f"{number:032x}" for number in range(9)]
CONTENT = bytes(range(256))


def test_one_of_many_readers_fetches(tmp_path):
    fetch = Mock(return_value=bytearray(CONTENT))
    with ThreadPoolExecutor(8) as ranks:
        found = ranks.map(lambda _: ObjectCache(tmp_path, 999).get(KEYS[0], 256, fetch), range(64))
    assert set(map(bytes, found)) == {CONTENT} and fetch.call_count == 1


def test_the_entry_used_longest_ago_makes_room_and_other_files_stay(tmp_path):
    (tmp_path / "notes.cached").write_bytes(bytes(9999))
    cache = ObjectCache(tmp_path, 600)
    for time, key in enumerate(KEYS[:2]):
        cache.put(key, 256, [CONTENT])
        os.utime(tmp_path / f"{key}.cached", (time, time))
    cache.open(KEYS[0], 256).close()
    cache.put(KEYS[2], 256, [CONTENT])
    assert cache.get(KEYS[3], 768, lambda: CONTENT * 3) == CONTENT * 3  # too large to keep
    assert {path.stem for path in tmp_path.iterdir()} == {KEYS[0], KEYS[2], "notes", "lock"}


@pytest.mark.parametrize("damage", [lambda old: old[:99], lambda old: b"x" + old[1:]])
def test_a_corrupt_entry_is_fetched_again(tmp_path, damage):
    cache, path = ObjectCache(tmp_path, 999), tmp_path / f"{KEYS[0]}.cached"
    cache.get(KEYS[0], 256, lambda: CONTENT)
    path.write_bytes(damage(intact := path.read_bytes()))
    assert cache.get(KEYS[0], 256, lambda: CONTENT) == CONTENT and path.read_bytes() == intact


def test_a_folder_that_cannot_be_written_only_costs_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert ObjectCache(tmp_path / "file", 999).get(KEYS[0], 256, lambda: CONTENT) == CONTENT
    assert "Set object_cache_path" in caplog.text


def test_a_disk_that_fills_up_during_a_write_only_costs_a_warning(tmp_path, monkeypatch, caplog):
    fill, limits = ObjectCache._fill, resource.getrlimit(resource.RLIMIT_FSIZE)

    def on_a_full_disk(blocks):
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        yield from blocks

    def failing_fill(cache, key, draft, size, blocks, is_synced):
        fill(cache, key, draft, size, on_a_full_disk(blocks), is_synced)

    monkeypatch.setattr(ObjectCache, "_fill", failing_fill)
    try:
        content = ObjectCache(tmp_path, 999).get(KEYS[0], 256, lambda: CONTENT)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert content == CONTENT and "cannot write" in caplog.text
    assert [path.name for path in tmp_path.iterdir()] == ["lock"]


def test_users_who_share_a_folder_share_no_entries(tmp_path, monkeypatch):
    cache = ObjectCache(tmp_path, 999)
    cache.get(KEYS[0], 256, lambda: CONTENT)
    assert {path.stat().st_mode & 0o077 for path in tmp_path.iterdir()} == {0}
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert cache.get(KEYS[0], 256, lambda: CONTENT[::-1]) == CONTENT[::-1]


def test_an_object_without_a_version_is_refused(monkeypatch):
    """The caches would go on serving it after it was replaced."""
    store = fsspec.filesystem("memory")
    monkeypatch.setattr(type(store), "info", lambda *_: {"type": "file", "size": 9})
    with pytest.raises(UserError, match="an ETag or a time"):
        objects.find_object("memory://a.bin")


def _die_while_writing(folder):
    def blocks():
        yield bytes(1 << 16)
        os.kill(os.getpid(), signal.SIGKILL)

    ObjectCache(folder, 1 << 20).put(KEYS[0], 1 << 17, blocks())


def test_a_kill_leaves_no_entry_and_its_space_comes_back(tmp_path):
    writer = multiprocessing.get_context("fork").Process(target=_die_while_writing, args=[tmp_path])
    writer.start()
    writer.join()
    cache = ObjectCache(tmp_path, 1 << 20)
    assert [*tmp_path.glob("*.partial")] and cache.open(KEYS[0], 1 << 17) is None
    cache.put(KEYS[1], 256, [CONTENT])
    assert not [*tmp_path.glob("*.partial")]


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 199), st.integers(1, 50)), min_size=1))
def test_ranges_come_back_in_their_order_however_they_are_joined(rows):
    contents = [CONTENT, CONTENT[::-1]]
    for number, content in enumerate(contents):
        fsspec.filesystem("memory").pipe_file(f"/ranges/{number}", content)
    found = [objects.find_object(f"memory://ranges/{number}") for number in range(2)]
    table = np.array([(owner, start, start + size) for owner, start, size in rows])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(objects, "GAP_BYTES", 9)
        patch.setattr(objects, "REQUEST_BYTES", 64)
        content = objects.read_now(objects.Ranges(found, table))
    assert content == b"".join(contents[owner][start:stop] for owner, start, stop in table)
