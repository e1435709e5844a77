"""Token files in a real S3 server, against the same files read from the server's folder."""

import os
import random
import shutil
import threading
from typing import get_args
from unittest.mock import Mock

import fsspec
import numpy as np
import pytest

from megatron.config.data import PackImpl
from megatron.data import Samples, read_ahead, write_token_file
from megatron.data.files import labels
from megatron.errors import UserError
from megatron.runtime import heartbeat
from megatron.storage import fetcher, retries
from megatron.storage.object_cache import ObjectCache
from megatron.storage.objects import find_object
from tests.data.helpers import VOCAB_SIZE, make_plan, write
from tests.data.test_changed_files import DOCUMENTS, preprocess_again, write_pair
from tests.data.test_phases import resumed
from tests.support.s3 import SECRET_KEY

BATCH = 4


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    """Switch off the client's own retries, so that the tests reach ours."""
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 0.001)
    monkeypatch.setattr(retries, "_last_warning", -np.inf)
    client = {"retries": {"max_attempts": 0}}
    monkeypatch.setitem(fsspec.config.conf, "s3", {"config_kwargs": client})
    monkeypatch.setattr(pytest.importorskip("s3fs").S3FileSystem, "retries", 1)


def documents(count, seed=0, longest=60):
    rng = np.random.default_rng(seed)
    return [rng.integers(1, 256, length) for length in rng.integers(0, longest, count)]


def write_large(prefix, has_record=False):
    """4 MiB, in documents of 256 tokens."""
    write_pair(prefix, np.random.default_rng(0).integers(1, 256, (4096, 256)), has_record)


def batches(plan, steps, split="train", cache=None, first=0):
    samples = Samples(plan, split, VOCAB_SIZE, with_positions=True, cache=cache)
    samples.prepare(first * BATCH)
    numbers = (step * BATCH + np.arange(BATCH) for step in range(first, steps))
    return map(np.stack, samples.read_each(numbers))


def assert_same(ours, expected):
    np.testing.assert_array_equal(np.concatenate([*ours], 2), np.concatenate([*expected], 2))


def bin_requests(s3):
    return [each for each in s3.proxy.requests if each.range and each.path.endswith(".bin")]


@pytest.mark.parametrize("pack_impl", get_args(PackImpl))
def test_blends_labels_phases_and_held_out_sets_come_as_from_disk(s3, tmp_path, pack_impl):
    for seed, name in enumerate(["a", "folder/b", "folder/c", "v"]):
        texts = documents(50, seed)
        write(s3.path / f"{name}_document", texts)
        answers = [np.where(np.arange(len(text)) > 2, text, -100) for text in texts]
        write_token_file(s3.path / f"{name}_label_document", answers, 1 << 20)

    def plan(root):
        names = [f"{root}/a_document", f"{root}/folder/*_document", f"{s3.path}/v_document"]
        answers = [name.replace("_document", "_label_document") for name in names]
        return make_plan(
            **{"train_data_paths": names, "train_label_data_paths": answers},
            **{"valid_data_paths": [f"{root}/v_document"], "test_data_paths": [f"{root}/folder"]},
            **{"train_data_weights": [3, 2, 1], "data_phases": [{"step": 21, "seq_length": 24}]},
            **{"pack_impl": pack_impl, "seq_length": 16, "batch_size": BATCH, "train_iters": 60},
            data_cache_path=str(tmp_path / str(root == s3.url)),
        )

    remote, local = plan(s3.url), plan(s3.path)
    for split in ("train", "valid", "test"):
        assert_same(batches(remote, 60, split), batches(local, 60, split))


def test_any_fsspec_url_serves(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write(tmp_path / "d/a", documents(50))
    url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").put(str(tmp_path / "d"), url, recursive=True)
    for name in (url, f"file://{tmp_path}/d/a"):
        local = make_plan(data_path=f"{tmp_path}/d/a")
        assert_same(batches(make_plan(data_path=name), 9), batches(local, 9))


@pytest.mark.parametrize("has_labels", [False, True])
def test_a_start_does_not_download_the_corpus(s3, has_labels, monkeypatch):
    monkeypatch.setattr(labels, "COMPARED_DOCUMENTS", 2)
    monkeypatch.setattr(read_ahead, "FIRST_WINDOW_BYTES", 1)
    write_large(s3.path / "a", has_record=has_labels)
    write_large(s3.path / "labels", has_record=True)
    keys = {"train_data_paths": [f"{s3.url}/a"], "seq_length": 256}
    keys |= {"train_label_data_paths": [f"{s3.url}/labels"]} if has_labels else {}
    plan = make_plan(**keys)
    next(batches(plan, 1))
    assert sum(s3.proxy.body_sizes) < (4 << 20) / 5
    s3.proxy.reset()
    next(batches(resumed(plan, 5, **keys), 1))
    assert has_labels or not bin_requests(s3)


def test_a_corpus_16_times_the_cache(s3, tmp_path, monkeypatch):
    """Two ranks with the same samples. A helper process fetches for them."""
    monkeypatch.setattr(fetcher, "HELPER_COST", 0)
    monkeypatch.setattr(fetcher, "_idle", helpers := [])
    monkeypatch.setattr(read_ahead, "WINDOWS_AHEAD", 1)
    monkeypatch.setattr(fetcher, "fetch", None)
    write_large(s3.path / "a")
    remote, local = (make_plan(data_path=f"{at}/a", seq_length=256) for at in (s3.url, s3.path))
    s3.proxy.reset()
    cache = ObjectCache(tmp_path / "objects", 1 << 18)
    ranks = [batches(remote, 100, cache=cache) for _ in range(2)]
    for first, second, expected in zip(*ranks, batches(local, 100), strict=True):
        assert_same([first, second], [expected] * 2)
        assert sum(map(size_of, cache.folder.glob("*"))) <= cache.limit
    assert len(bin_requests(s3)) == len(set(bin_requests(s3))) < 100 * BATCH  # fewer than samples
    for helper in helpers:
        helper.communicate()
    assert {helper.returncode for helper in helpers} == {0}


def size_of(path):
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def test_a_corpus_that_fits_is_copied_and_then_needs_no_store(s3, tmp_path, monkeypatch):
    def at_once(work, *arguments):
        (future := in_background(work, *arguments)).exception()
        return future

    in_background = read_ahead.in_background
    monkeypatch.setattr(read_ahead, "in_background", at_once)
    write(s3.path / "a", documents(500))
    remote, local = (make_plan(data_path=f"{at}/a", seq_length=64) for at in (s3.url, s3.path))
    next(batches(remote, 1))
    s3.proxy.reset()
    assert_same(batches(remote, 200, first=1), batches(local, 200, first=1))
    assert not s3.proxy.requests


def test_no_fault_changes_a_batch(s3, caplog):
    fsspec.config.conf["s3"]["config_kwargs"]["read_timeout"] = 1
    write(s3.path / "a", documents(400, longest=2000))
    rng, stalls = random.Random(0), iter(["stall"])
    faults = ["500", "503", "reset", "short body", "429", *[None] * 7]
    s3.proxy.fault = lambda request: (request.range and next(stalls, None)) or rng.choice(faults)
    remote, local = (make_plan(data_path=f"{at}/a", seq_length=512) for at in (s3.url, s3.path))
    cache = ObjectCache(s3.path / "cache", 1 << 18)
    assert_same(batches(remote, 30, cache=cache), batches(local, 30))
    assert f"a request for {s3.url}/a" in caplog.text and SECRET_KEY not in caplog.text


def test_an_outage_ends_a_start_but_not_a_run(s3, monkeypatch, caplog):
    write(s3.path / "a", documents(50))
    remote, local = (make_plan(data_path=f"{at}/a") for at in (s3.url, s3.path))
    monkeypatch.setattr(retries, "RETRY_SECONDS", 0)
    monkeypatch.setattr(retries, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(retries, "_SECONDS_BETWEEN_WARNINGS", 0)
    stream, phases = batches(remote, 3), []

    def fail_until_reported(request):
        phases.append(heartbeat.is_in("storage"))
        return None if f"still waiting for {s3.url}/a.bin" in caplog.text else "503"

    s3.proxy.fault = fail_until_reported
    assert_same(stream, batches(local, 3))
    assert any(phases)
    for status in ("503", "403"):
        s3.proxy.fault = lambda request, status=status: status
        with pytest.raises(UserError, match=f"data_path: cannot read {s3.url}/a.idx"):
            make_plan(data_path=f"{s3.url}/a")


def test_a_refusal_at_the_end_of_a_long_outage_gets_its_own_minute(monkeypatch):
    def answer(*errors):
        clock = Mock(monotonic=Mock(return_value=0))
        clock.sleep = lambda _: setattr(clock.monotonic, "return_value", clock.monotonic() + 25)
        monkeypatch.setattr(retries, "time", clock)
        return retries.retrying("s3://a", Mock(side_effect=[*errors, 7]), outlasts_outages=True)

    assert answer(*[OSError] * 9, PermissionError, FileNotFoundError) == 7
    with pytest.raises(UserError, match="PermissionError"):
        answer(OSError, *[PermissionError] * 4)


def test_a_missing_object_and_a_credential_are_refused(s3):
    with pytest.raises(UserError, match=f"cannot read {s3.url}/a.idx: No such object"):
        make_plan(data_path=f"{s3.url}/a")
    with pytest.raises(ValueError, match="must not hold a password"):
        make_plan(data_path="s3://key:hidden@bucket/a")


def test_a_failing_web_server_is_not_taken_for_a_missing_file(s3, monkeypatch):
    monkeypatch.setattr(retries, "RETRY_SECONDS", 0)
    s3.proxy.fault = lambda request: request.path[1:]
    assert find_object(f"{s3.proxy.url}/404") is None
    with pytest.raises(UserError, match="cannot read"):
        find_object(f"{s3.proxy.url}/503")


@pytest.mark.parametrize("new_size", [4000, 1])
def test_an_object_that_is_replaced_during_a_read_stops_the_run(s3, new_size):
    write_pair(s3.path / "a", DOCUMENTS, False)
    stream, once = batches(make_plan(data_path=f"{s3.url}/a"), 1), threading.Lock()

    def replace(request):
        if once.acquire(blocking=False):
            write_pair(s3.path / "new", DOCUMENTS[:, :new_size] + 1, False)
            (s3.path / "new.bin").replace(s3.path / "a.bin")

    s3.proxy.fault = replace
    with pytest.raises(UserError, match=f"{s3.url}/a.bin was replaced"):
        next(stream)


@pytest.mark.parametrize("has_record", [True, False])
def test_a_run_moves_between_disk_and_store_and_notices_other_content(s3, has_record):
    write_pair(s3.path / "a", DOCUMENTS, has_record)
    plan = first = make_plan(data_path=f"{s3.path}/a")
    for step, root in enumerate([s3.url, s3.path, s3.url, s3.url], 1):
        plan = resumed(plan, step, data_path=f"{root}/a")
        os.utime(s3.path / "a.bin", (step, step))  # as after an upload of the same content
        assert_same(batches(plan, 9, first=step), batches(first, 9, first=step))
    preprocess_again(s3.path / "a", has_record)
    with pytest.raises(UserError, match=f"{s3.url}/a does not hold what it held"):
        resumed(plan, 5, data_path=f"{s3.url}/a")


def test_a_new_object_beside_its_old_record_is_noticed(s3):
    write_pair(s3.path / "a", DOCUMENTS, True)
    plan = make_plan(data_path=f"{s3.url}/a")
    preprocess_again(s3.path / "b", False)
    shutil.copy(s3.path / "b.bin", s3.path / "a.bin")
    with pytest.raises(UserError, match="has changed since it was preprocessed"):
        resumed(plan, 5, data_path=f"{s3.url}/a")


def test_files_that_differ_in_one_token_stay_apart_and_copies_stay_one(s3):
    write_pair(s3.path / "a", DOCUMENTS, False)
    preprocess_again(s3.path / "b", False)

    def plan(root):
        phase = {"step": 3, "train_data_paths": [f"{s3.path}/a", f"{root}/b"]}
        return make_plan(train_data_paths=[f"{root}/a"], data_phases=[phase], batch_size=BATCH)

    assert_same(*(batches(plan(at), 9) for at in (s3.url, s3.path)))
