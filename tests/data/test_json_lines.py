import gzip
import json
import lzma

import pytest

from megatron.data import json_lines
from megatron.data.json_lines import input_files, read_texts, zstd
from megatron.errors import UserError

TEXTS = ["one\n\ntwo", "caf\xe9 \u2028 \U0001f600", " three "]
CLEAN = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS).encode()
COMPRESSORS = {"zst": zstd.compress, "gz": gzip.compress, "xz": lzma.compress}


def texts_of(path, content, **options):
    path.write_bytes(content)
    return list(read_texts(input_files(str(path)), "text", **options))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        b"\xef\xbb\xbf" + CLEAN,
        CLEAN.replace(b"\n", b"\r\n"),
        b"\n" + CLEAN.replace(b"\n", b"\n \n"),
        CLEAN.rstrip(),
        CLEAN + b'{"text": ""}\n{"text": " \\n"}\n',
        CLEAN.replace(b"{", b'{"score": NaN, '),
        CLEAN.replace(b'"one\\n\\ntwo"', b'["one", "two"]'),
    ],
    ids=["clean", "bom", "crlf", "blank", "no newline", "empty texts", "nan", "paragraphs"],
)
def test_untidy_files_give_the_clean_result(tmp_path, content):
    assert texts_of(tmp_path / "a.jsonl", content) == TEXTS


@pytest.mark.parametrize(("extension", "compress"), COMPRESSORS.items())
def test_compressed_files_are_read_whole_or_refused(tmp_path, extension, compress):
    path = tmp_path / f"a.jsonl.{extension}"
    assert texts_of(path, compress(CLEAN) * 2) == TEXTS * 2
    for broken in (compress(CLEAN)[:-3], CLEAN):
        with pytest.raises(UserError, match=rf"{path}, line \d: cannot read"):
            texts_of(path, broken)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "not one JSON object"),
        (b'["text"]', "expected an object"),
        (b'{"body": "x"}', r'there is no key "text", only \[.body.\]'),
        (b'{"text": null}', '"text" is null, not a string'),
        (b'{"text": [1]}', r'"text" is \[1\], not a string'),
        (b'{"text": "caf\xe9"}', "byte 14 is not UTF-8"),
        (b'{"text": "\\ud83d"}', "the text holds half of a surrogate pair"),
        (b'{"text": "' + b"x" * 2**20 + b'"}', "the line is over 1 MiB"),
    ],
    ids=range(8),
)
def test_a_bad_line_is_named(tmp_path, monkeypatch, line, message):
    monkeypatch.setattr(json_lines, "BATCH_BYTES", 30)
    with pytest.raises(UserError, match=f"a.jsonl, line 5: {message}"):
        texts_of(tmp_path / "a.jsonl", CLEAN + b"\n" + line + b"\n" + CLEAN, max_line_mib=1)


def test_inputs_that_hold_no_json_lines(tmp_path):
    with pytest.raises(UserError, match="is a folder"):
        input_files(str(tmp_path))
    with pytest.raises(UserError, match="there is no file"):
        input_files(str(tmp_path / "a.jsonl"))
    with pytest.raises(UserError, match="jsonl holds no documents"):
        texts_of(tmp_path / "a.jsonl", b'\n{"text": ""}\n')
