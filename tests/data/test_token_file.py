import struct
from pathlib import Path

import numpy as np
import pytest

from megatron.data import TokenFile, write_token_file
from megatron.data.files import token_file
from megatron.errors import UserError
from tests.data.helpers import make_plan, numbered_documents, write

DOCUMENTS = [[10, 11, 12], [20, 21, 22, 23, 24], [30, 31], [40, 41, 42, 43]]


@pytest.mark.parametrize(("vocab_size", "code", "width"), [(65499, 8, 2), (65500, 4, 4)])
def test_the_bytes_are_gpt_neoxs(tmp_path, monkeypatch, vocab_size, code, width):
    monkeypatch.setattr(token_file, "WRITE_CHUNK", 3)
    write_token_file(tmp_path / "a.b", DOCUMENTS, vocab_size)
    offsets = [width * start for start in (0, 3, 8, 10)]
    index = struct.pack("<QBQQ4i4q5q", 1, code, 4, 5, 3, 5, 2, 4, *offsets, *range(5))
    assert (tmp_path / "a.b.idx").read_bytes() == b"MMIDIDX\0\0" + index
    content = b"".join(token.to_bytes(width, "little") for doc in DOCUMENTS for token in doc)
    assert (tmp_path / "a.b.bin").read_bytes() == content
    file = TokenFile(tmp_path / "a.b")
    assert [file[i].tolist() for i in range(len(file))] == DOCUMENTS


@pytest.mark.parametrize(
    ("extension", "damage", "message"),
    [
        ("bin", lambda content: content[:-2], "is cut short"),
        ("bin", lambda content: b"", "is cut short"),
        ("bin", lambda content: content * 2, "does not belong"),
        ("idx", lambda content: content[:-1], "is cut short"),
        ("idx", lambda content: content[:20], "is not a token index"),
        ("idx", lambda content: b"X" + content[1:], "is not a token index"),
        ("idx", lambda content: b"TNTIDX\0\0" + content[8:], "is in the old TNTIDX format"),
        ("idx", lambda content: content[:17] + b"\x63" + content[18:], "has version 1 and"),
    ],
)
def test_a_corrupt_file_is_named_with_its_key(tmp_path, extension, damage, message):
    prefix = write(tmp_path / "a", DOCUMENTS)
    path = Path(f"{prefix}.{extension}")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=f"train_data_paths: {path} {message}"):
        make_plan(train_data_paths=[prefix])


@pytest.mark.parametrize("offset", [0, 10**6])
def test_a_wrong_offset_gives_no_tokens(tmp_path, offset):
    index = Path(write(tmp_path / "a", DOCUMENTS) + ".idx")
    content = bytearray(index.read_bytes())
    struct.pack_into("<q", content, 34 + 4 * 4 + 8 * 2, offset)
    index.write_bytes(content)
    with pytest.raises(UserError, match="idx is corrupt at document 2"):
        TokenFile(tmp_path / "a")[2]


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match=f"data_path: cannot read {tmp_path}/a.idx"):
        make_plan(data_path=str(tmp_path / "a"))
    prefix = write(tmp_path / "a_body_document", DOCUMENTS)
    with pytest.raises(UserError, match=f"did you mean {prefix}"):
        make_plan(data_path=str(tmp_path / "a_text_document"))


def test_a_failed_write_leaves_the_old_pair(tmp_path):
    prefix = write(tmp_path / "a", DOCUMENTS)
    with pytest.raises(OverflowError):
        write(prefix, [[1, 2], [70_000]])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.bin", "a.idx"]
    assert TokenFile(prefix)[3].tolist() == DOCUMENTS[3]


def test_the_fingerprint_follows_lengths_and_tokens(tmp_path):
    corpora = [
        numbered_documents([3, 5]),
        numbered_documents([5, 3]),
        [np.add(document, 1) for document in numbered_documents([3, 5])],
    ]
    files = [TokenFile(write(tmp_path / str(i), corpus)) for i, corpus in enumerate(corpora)]
    assert len({file.fingerprint for file in files}) == 3
