"""Token files that change between starts or during a run, and files that are no labels."""

import errno
import fcntl
import os
import shutil
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier
from unittest.mock import patch

import numpy as np
import pytest

from megatron.config import TokenizerConfig
from megatron.data import DataPlan, Samples, write_token_file
from megatron.data.files import checksums
from megatron.data.files.token_file import HEADER, TokenFile, record_path, writing_token_file
from megatron.data.files.token_record import TokenRecord
from megatron.data.summary import describe_data
from megatron.errors import UserError
from megatron.tokenizer import build_tokenizer
from tests.data.helpers import VOCAB_SIZE, make_plan, read
from tests.data.test_phases import resumed

DOCUMENTS = np.random.default_rng(0).integers(2, 256, (20, 4000))
UNSAMPLED = 3000  # a token that the fingerprint does not read
KEYS = {"train_data_paths": ["d/a"], "train_label_data_paths": ["d/a_labels"]}
KEYS |= {"valid_data_paths": ["d/v"], "data_phases": [{"step": 2, "seq_length": 8}]}


def write_pair(prefix, documents, has_record):
    if not has_record:
        return write_token_file(prefix, documents, 1 << 20)
    config = TokenizerConfig(tokenizer_type="CharLevelTokenizer")
    with writing_token_file(prefix, 1 << 20) as writer:
        writer.append(documents.ravel(), [len(ids) for ids in documents])
    record = TokenRecord.describing(writer.counts, build_tokenizer(config), config, None)
    return record_path(prefix).write_text(record.to_json())


@pytest.fixture(params=[True, False], ids=["ours", "GPT-NeoX's"])
def has_record(request, tmp_path, monkeypatch):
    """The files count as large."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(checksums, "SMALL_FILE_BYTES", 0)
    for name in ("a", "a_labels", "v"):
        write_pair(f"d/{name}", DOCUMENTS, request.param)
    return request.param


def preprocess_again(prefix, has_record):
    edited = DOCUMENTS.copy()
    edited[0, UNSAMPLED] = 1
    write_pair(prefix, edited, has_record)


def zero_in_place(prefix, _):
    """And put the time back, as `cp -p` and `rsync -t` do."""
    before = Path(f"{prefix}.bin").stat()
    with Path(f"{prefix}.bin").open("r+b") as file:
        file.seek(4 * UNSAMPLED)
        file.write(bytes(4))
    os.utime(f"{prefix}.bin", ns=(before.st_atime_ns, before.st_mtime_ns))


def move_a_document(prefix, _):
    with Path(f"{prefix}.idx").open("r+b") as file:
        file.seek(HEADER.size + 4 * len(DOCUMENTS) + 8)
        file.write(np.array([4], "<i8").data)


CHANGES = [preprocess_again, zero_in_place, move_a_document]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("prefix", ["d/a", "d/a_labels", "d/v"])
def test_a_resume_and_a_live_run_name_the_changed_file(has_record, prefix, change):
    plan = make_plan(**KEYS)
    samples = Samples(plan, "valid" if prefix == "d/v" else "train", VOCAB_SIZE)
    samples.read(np.arange(1))
    change(prefix, has_record)
    with pytest.raises(UserError, match=rf"{prefix}\b"):
        samples.read(np.arange(1))
    with pytest.raises(UserError, match=rf"{prefix}\b.*(has changed|does not hold what it held)"):
        resumed(plan, 5, **KEYS)


def test_a_file_that_is_cut_short_or_changed_during_a_read_stops_the_run(has_record):
    samples = Samples(make_plan(data_path="d/a"), "train", VOCAB_SIZE)
    with (
        patch("megatron.data.samples.prefetch", lambda _: zero_in_place("d/a", None)),
        pytest.raises(UserError, match="d/a"),
    ):
        samples.read(np.arange(1))
    os.truncate("d/a.bin", 0)
    with pytest.raises(UserError, match=r"d/a\.bin is cut short"):
        samples.read(np.arange(1))


def test_a_file_is_read_once_for_each_copy_and_copies_resume(has_record):
    with patch.object(checksums, "_read_checksum", wraps=checksums._read_checksum) as reads:
        plan = make_plan(data_path="d/a")
        assert reads.call_count == (not has_record)
        samples, expected = Samples(plan, "train", VOCAB_SIZE), read(plan, range(5))
        before = samples.read(np.arange(5)).tokens
        shutil.rmtree("d/index_cache")
        reads.reset_mock()
        assert read(resumed(plan, 5, data_path="d/a"), range(5)) == expected
        assert reads.call_count == 0

        Path("d/a.bin").touch()
        assert (samples.read(np.arange(5)).tokens == before).all()
        assert read(resumed(plan, 5, data_path="d/a"), range(5)) == expected
        assert reads.call_count == 1

        shutil.copytree("d", "copy")
        shutil.move("d", "moved")
        assert (samples.read(np.arange(5)).tokens == before).all()
        for prefix in ("copy/a", "moved/a") * 2:
            assert read(resumed(plan, 5, data_path=prefix), range(5)) == expected
        assert reads.call_count == 2


@pytest.mark.parametrize("has_record", [False], indirect=True)
@pytest.mark.parametrize("folder", ["read-only", "without locks"])
def test_one_rank_reads_a_file_and_says_so(has_record, folder, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("home").absolute()))
    monkeypatch.setattr(checksums, "PROGRESS_SECONDS", 0)
    flock, read_checksum, ranks = fcntl.flock, checksums._read_checksum, Barrier(3)

    def flock_only_at_home(file, operation):
        if "/home/deepy/" not in file.name:
            raise OSError(errno.ENOSYS, "no locks")
        flock(file, operation)

    def read_slowly(*arguments):
        time.sleep(0.2)
        return read_checksum(*arguments)

    def start(_):
        file = TokenFile("d/a")
        ranks.wait()
        return checksums.Checksums(None).of(file)

    if folder == "read-only":
        Path("d/index_cache").touch()  # this stops even root
    else:
        monkeypatch.setattr(fcntl, "flock", flock_only_at_home)
    with (
        patch.object(checksums, "_read_checksum", wraps=read_slowly) as reads,
        ThreadPoolExecutor(3) as pool,
    ):
        found = {checksum for _run in range(2) for checksum in pool.map(start, range(3))}
    assert found == {zlib.crc32(Path("d/a.bin").read_bytes())} and reads.call_count == 1
    assert "reading d/a.bin once for its checksum" in caplog.text


def test_a_plan_without_checksums_gains_them(has_record):
    stored = make_plan(data_path="d/a", sample_order="neox").model_dump(exclude={"checksums"})
    del stored["sets"]["train"]["sources"][0]["checksum"]
    shutil.rmtree("d/index_cache", ignore_errors=True)
    with patch.object(checksums, "_read_checksum", wraps=checksums._read_checksum) as reads:
        plan = resumed(DataPlan.model_validate(stored), 5, data_path="d/a")
    assert reads.call_count == (not has_record)
    preprocess_again("d/a", has_record)
    with pytest.raises(UserError, match="d/a does not hold what it held"):
        resumed(plan, 6, data_path="d/a")


def test_edited_text_under_a_new_name_serves_a_phase_and_validation(has_record):
    keys = {"train_data_paths": ["d/a"], "valid_data_paths": ["d/v"]}
    stored = make_plan(**keys)
    preprocess_again("d/edited", has_record)
    keys |= {"valid_data_paths": ["d/edited"]}
    plan = resumed(stored, 5, **keys, data_phases=[{"step": 6, "train_data_paths": ["d/edited"]}])
    [place] = Samples(plan, "train", VOCAB_SIZE).locate(np.array([5]))
    assert place.source.file.prefix == "d/edited"
    lines = "\n".join(describe_data(resumed(plan, 9, **keys)))
    assert "validation data was replaced after step 5" in lines


PADDED = np.where(np.arange(4000) < 100, DOCUMENTS, 0)


@pytest.mark.parametrize("pack_impl", ["packed", "best_fit"])
@pytest.mark.parametrize(
    ("tokens", "labels", "message"),
    [
        (DOCUMENTS, DOCUMENTS > 99, "a mask of 0 and 1"),
        (PADDED, PADDED > 0, "a mask of 0 and 1"),
        (DOCUMENTS, np.roll(DOCUMENTS, -1), "shifted labels"),
        (PADDED, np.roll(PADDED, 1), "shifted labels"),
        (DOCUMENTS, np.where(np.arange(4000) == 3, np.roll(DOCUMENTS, -1), -100), "shifted"),
    ],
)
def test_labels_that_are_not_the_tokens_are_refused(tmp_path, pack_impl, tokens, labels, message):
    write_pair(tmp_path / "a", tokens, False)
    write_pair(tmp_path / "b", labels, False)
    keys = {"train_data_paths": [f"{tmp_path}/a"], "train_label_data_paths": [f"{tmp_path}/b"]}
    with pytest.raises(UserError, match=f"{tmp_path}/b seems to hold {message}"):
        make_plan(**keys, pack_impl=pack_impl)
