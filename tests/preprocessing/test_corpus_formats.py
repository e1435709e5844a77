"""Every input format, tidy, untidy and broken."""

import bz2
import gzip
import io
import json
import lzma
import random
import tarfile
import zipfile
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import feather, parquet

from megatron.errors import UserError
from megatron.preprocessing import blocks
from megatron.preprocessing.files import input_files
from megatron.preprocessing.formats import zstd
from megatron.preprocessing.reading import TextCorpus

TEXTS = ["one\n\ntwo", "caf\xe9 \u2028 \U0001f600", " three "]
CLEAN = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS).encode()
MEMBERS = {name: text.encode() for name, text in zip(["b", "d/a.txt", "c.py"], TEXTS, strict=True)}
COMPRESSORS = {"zst": zstd.compress, "gz": gzip.compress, "xz": lzma.compress, "bz2": bz2.compress}


def tar(members):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def zipped(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    return content.getvalue()


def parquet_of(**columns):
    content = io.BytesIO()
    parquet.write_table(pa.table(columns), content, row_group_size=2)
    return content.getvalue()


def arrow_of(**columns):
    content, table = io.BytesIO(), pa.table(columns)
    with pa.ipc.new_stream(content, table.schema) as writer:
        writer.write_table(table)
    return content.getvalue()


def feather_of(**columns):
    content = io.BytesIO()
    feather.write_feather(pa.table(columns), content, chunksize=2)
    return content.getvalue()


CSV = 'id,text\n1,"one\n\ntwo"\n2,caf\xe9 \u2028 \U0001f600\n3, three \n'.encode()
ARRAY = json.dumps([{"text": text} for text in TEXTS], indent=2).encode()
PACKED = {
    **dict.fromkeys(
        ["a.pq", "a.parq", "a.parquet.gzip", "a.snappy.parquet"], parquet_of(text=TEXTS)
    ),
    **dict.fromkeys(["a.feather", "file.arrow"], feather_of(id=[1, 2, 3], text=TEXTS)),
    "a.csv.gz": gzip.compress(CSV),
    "a.tsv.zst": zstd.compress(CSV.replace(b",", b"\t")),
    "csv.zip": zipped({"README.md": b"About", "a.csv": CSV}),
    "array.json": ARRAY,
    "array.json.xz": lzma.compress(ARRAY),
    **{f"a.jsonl.{ending}": compress(CLEAN) for ending, compress in COMPRESSORS.items()},
    "A.JSON.GZ": gzip.compress(CLEAN),
    "a.parquet": parquet_of(id=[1, 2, 3], text=TEXTS),
    "coded.parquet": parquet_of(text=pa.array(TEXTS).dictionary_encode()),
    "binary.parquet": parquet_of(text=list(MEMBERS.values())),
    "a.arrow": arrow_of(text=TEXTS, id=[1, 2, 3]),
    "a.zip": zipped({"d/": b"", **MEMBERS, "__MACOSX/._b": b"\xff"}),
    "lines.zip": zipped({"a.jsonl": CLEAN}),
    "a.tar.gz": gzip.compress(tar(MEMBERS)),
    "a.tgz": gzip.compress(tar({"a.jsonl.xz": lzma.compress(CLEAN)})),
    "a.jsonl.zst.tar": tar({"part0": zstd.compress(CLEAN)}),
}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def texts_of(name, content, **options):
    Path(name).write_bytes(content)
    return list(TextCorpus(input_files([name]), **options).texts())


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        b"\xef\xbb\xbf" + CLEAN,
        CLEAN.replace(b"\n", b"\r\n"),
        b"\n" + CLEAN.replace(b"\n", b"\n \n"),
        CLEAN.rstrip(),
        CLEAN + b'{"text": ""}\n{"text": " \\n"}\n',
        CLEAN.replace(b"{", b'{"score": NaN, "url": "\\ud83d", '),
    ],
    ids=["clean", "bom", "crlf", "blank", "no newline", "empty texts", "nan"],
)
def test_untidy_files_give_the_clean_result(content):
    assert texts_of("a.jsonl", content) == TEXTS


def test_a_text_file_is_one_document_however_it_was_saved():
    assert texts_of("a.txt", b"\xef\xbb\xbfone\r\n\rtwo\r\n") == ["one\n\ntwo\n"]
    assert texts_of("a.txt.gz", gzip.compress(b"one\n")) == ["one\n"]


@pytest.mark.parametrize("name", PACKED)
def test_every_format_is_read_whole_or_refused_wherever_it_is_cut(name):
    content = PACKED[name]
    assert texts_of(name, content) == TEXTS
    for size in range(0, len(content), len(content) // 40 + 1):
        try:
            texts = texts_of(name, content[:size])
        except UserError as error:
            assert str(error).startswith(name)
        else:  # only padding was lost
            assert texts == TEXTS


@pytest.mark.parametrize(("ending", "compress"), COMPRESSORS.items())
def test_joined_streams_are_all_read(ending, compress):
    name, content = f"a.jsonl.{ending}", compress(CLEAN)
    assert texts_of(name, content * 2) == TEXTS * 2
    with pytest.raises(UserError, match=f"{name}, line 4: cannot read"):
        texts_of(name, content + random.Random(0).randbytes(200_000))
    with pytest.raises(UserError, match="cannot read"):
        texts_of(f"a.txt.{ending}", content + random.Random(0).randbytes(200_000))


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
        (b"[" * 100_000, "maximum recursion|Stack overflow"),
        (b'{"text": "' + b"x" * 2**21 + b'"}', "the document is over 1 MiB"),
    ],
    ids=range(9),
)
def test_a_bad_line_is_named_or_skipped(line, message):
    content, faults = CLEAN + b"\n" + line + b"\n" + CLEAN + b"junk", []
    with pytest.raises(UserError, match=f"a.jsonl, line 5: ({message}).*--skip-bad"):
        texts_of("a.jsonl", content, max_line_mib=1)
    assert texts_of("a.jsonl", content, max_line_mib=1, skip=faults.append) == TEXTS * 2
    assert [fault.split(":")[0] for fault in faults] == ["a.jsonl, line 5", "a.jsonl, line 9"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"\n", "a.jsonl holds no documents"),
        ("a.jsonl", b'{"text": ""}', "a.jsonl holds no documents"),
        ("a.jsonl.gz", gzip.compress(CLEAN, 0)[:-20], "a.jsonl.gz, line 3: cannot read"),
        ("a.jsonl", b'[\n{"text": "a"}\n]', "line 1: a JSON array starts here"),
        ("a.txt", b"one\ncaf\xe9", "a.txt, line 2: the text is not UTF-8"),
        ("a.txt", b"x" * (2**20 + 1), "a.txt: the document is over 1 MiB"),
        ("a.parquet", parquet_of(body=TEXTS), r'no column "text", only \[.body.\]'),
        ("a.parquet", parquet_of(text=[*TEXTS, None]), 'a.parquet, row 4: "text" is null'),
        ("a.parquet", parquet_of(text=[b"a", b"\xff"]), "row 2: byte 1 is not UTF-8"),
        ("a.arrow", arrow_of(text=["a", "x" * 2**21]), "row 2: the document is over 1 MiB"),
        ("a.zip", zipped({"b.jsonl": b"\n{"}), "a.zip, member b.jsonl, line 2"),
        ("a.zip", zipped({"b.tar": tar(MEMBERS)}), "b.tar cannot be read inside an archive"),
        ("a.tar", tar(MEMBERS)[:1024], "a.tar: cannot read"),
        ("a.tar", tar(MEMBERS) * 2, "data follows the archive's end"),
    ],
    ids=range(14),
)
def test_a_bad_file_is_named(name, content, message):
    with pytest.raises(UserError, match=message):
        texts_of(name, content, max_line_mib=1)


@given(
    texts=st.lists(st.text().map("x".__add__), min_size=1),
    escaped=st.booleans(),
    block_bytes=st.integers(1, 200),
)
def test_blocks_of_any_size_give_the_texts_and_count_the_lines(texts, escaped, block_bytes):
    lines = [json.dumps({"text": text}, ensure_ascii=escaped).encode() for text in texts]
    faults = []
    with mock.patch.object(blocks, "BLOCK_BYTES", block_bytes):
        assert texts_of("a.jsonl", b"\n".join([*lines, b"{"]), skip=faults.append) == texts
    assert len(faults) == 1 and f"line {len(texts) + 1}:" in faults[0]


def test_a_block_of_string_views_holds_only_its_own_rows():
    texts = [f"{number} " * 2000 for number in range(400)]
    chat = pa.large_list(pa.struct({"content": pa.string_view()}))
    chats = pa.array([[{"content": text}] for text in texts], chat)
    content = arrow_of(text=pa.array(texts, pa.string_view()), chat=chats)
    assert texts_of("a.arrow", content) == texts
    corpus = TextCorpus([Path("a.arrow")], optional_keys=["chat"])
    assert sum(len(block.data) for _, block in corpus.blocks()) < 1.1 * len(content)


def test_folders_and_globs_give_their_files_in_order():
    data = ["d/a,[1].jsonl", "d/b/c.txt", "d/b/d.MD", "d/b/e.rst", "d/z.parquet"]
    ignored = ["d/.git/x", "d/README.md", "d/_SUCCESS", "d/p.bin", "d/p.meta.json"]
    ignored += ["d/LICENSE.rst", "d/b/c.txt~", "d/b/Thumbs.db", "d/desktop.ini"]
    for name in reversed(data + ignored):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()

    def found(*arguments):
        return list(map(str, input_files(arguments)))

    assert found("d/**") == found("d/*") == found(data[0], "d/b,d/*.parquet,") == data
    Path("d/p_preprocess.partial").mkdir()
    Path("d/p_preprocess.partial/journal.json").touch()
    assert found("d/**") == data
    Path("d/b/up").symlink_to("..")
    assert found("d") == data
    with pytest.raises(UserError, match=r"there is no file d/\*.zst"):
        found("d/*.zst")
    Path("d/more.jsonl.lz4").touch()
    with pytest.raises(UserError, match="lz4 is in an unsupported format"):
        TextCorpus(input_files(["d"]))
