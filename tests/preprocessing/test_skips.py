"""A folder and its archive give the same documents, and all that is left out is counted."""

import io
import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from megatron.commands.arguments import corpus_of, corpus_parser, listing_of
from tests.preprocessing.commands import BYTES, deepy, documents, refused, write_texts

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
PREPROCESS = f"preprocess {BYTES} --output-prefix out/p --overwrite --input"


def write_tree(names, root="corpus"):
    """Each file holds its own name."""
    for name in names:
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"text": name}) if name.endswith(".jsonl") else name)


def read(source):
    """The documents, and the summary's count for the first word of each cause."""
    said = deepy(f"{PREPROCESS} {source}")
    counts = re.findall(r"^(\d+) (\w+).* were skipped; the first is \S", said, re.MULTILINE)
    return sorted(documents("out/p_text_document")), {word: int(n) for n, word in counts}


def forms():
    return ["corpus", *(shutil.make_archive("c", kind, ".", "corpus") for kind in ("zip", "gztar"))]


@pytest.mark.parametrize("ending", ["txt", "jsonl"])
def test_no_document_is_dropped_for_its_name(ending):
    names = [f"{f}/{n}.{ending}" for f in ("public", "licensed", "readmes") for n in range(3)]
    names += ["license-disputes-2024.md", "readme_first.rst", "_success_stories.md"]
    names += ["old~/a.txt", "x.bin/a.txt", "project/README.md", "project/LICENSE.rst"]
    write_tree(names)
    for source in [*forms(), "'corpus/**'"]:
        assert read(source) == (sorted(names), {})


def test_what_is_passed_over_is_the_same_in_an_archive_and_is_counted():
    ignored = [".env", ".git/config", ".git/HEAD", "data/.notes.txt", "data/a.jsonl~", "Thumbs.db"]
    ignored += ["README.md", "LICENSE", "data/_SUCCESS", "p_text_document.bin"]
    write_tree(["data/a.jsonl", *ignored])
    counts = {"hidden": 3, "backups": 1, "system": 2, "READMEs": 2, "token": 1}
    for source in forms():
        assert read(source) == (["data/a.jsonl"], counts)
    assert read("corpus/README.md corpus/data/.notes.txt")[0] == ["README.md", "data/.notes.txt"]
    said = deepy("train-tokenizer --input c.zip --vocab-size 260 --output t.json")
    assert "3 hidden files or folders were skipped" in said


_FOLDERS = st.sampled_from(["a", "b", ".git", "licensed", "x~", "__MACOSX"])
_FILES = st.sampled_from(
    [
        "t.txt",
        "r.jsonl",
        "README.md",
        "LICENSE",
        ".env",
        "t.txt~",
        "p.idx",
        "m.py",
        "notes",
        "t.csv",
        "package.json",
        "logo.png",
        "r.jsonl.1",
    ]
)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.lists(_FOLDERS, max_size=2), _FILES), max_size=8),
    st.sampled_from(["zip", "tar"]),
)
def test_any_folder_gives_what_its_archive_gives(files, kind):
    with tempfile.TemporaryDirectory() as scratch:
        root = f"{scratch}/corpus"
        write_tree(["kept.txt", *("/".join([*folders, name]) for folders, name in files)], root)
        sources = root, shutil.make_archive(f"{scratch}/c", kind, root)
        folder, archive = map(texts_and_faults, sources)
    assert folder == archive and "kept.txt" in folder[0]


def texts_and_faults(source):
    arguments = corpus_parser(None).parse_args(["--skip-bad", "--input", source])
    corpus = corpus_of(arguments, listing_of(arguments))
    return sorted(corpus.texts()), corpus.skip.count


def test_a_file_of_unknown_format_is_a_document_in_a_folder_and_in_its_archive():
    write_tree(names := ["enwik8", "src/main.py", "wiki.train.raw"])
    for source in forms():
        assert read(source) == (names, {})
    assert "3 files were taken as source code or plain text" in deepy(f"{PREPROCESS} corpus")


@pytest.mark.parametrize("name", ["a.xlsx", "a.jsonl.1", "text/part-00000"])
def test_data_of_unknown_format_is_refused_in_a_folder_and_in_its_archive(name):
    write_tree(["a.txt", name])
    if "part" in name:
        write_texts(f"corpus/{name}", ["a", "b"])
    for source in forms():
        with pytest.raises(SystemExit, match="2"):
            deepy(f"{PREPROCESS} {source}", said := io.StringIO())
        assert re.search(f"{name} (is in an unsupported format|holds JSON Lines)", said.getvalue())


def test_a_file_is_read_once_whatever_names_it_has():
    write_tree(["a.txt", "b.txt"])
    os.link("corpus/a.txt", "corpus/hard.txt")
    Path("corpus/soft.txt").symlink_to("b.txt")
    for source in ("corpus", shutil.make_archive("c", "tar", "corpus")):
        assert read(source) == (["a.txt", "b.txt"], {"repeated": 2})
    assert read("corpus/a.txt ./corpus/a.txt") == (["a.txt"], {"repeated": 1})


def test_an_input_with_nothing_but_hidden_files_says_so():
    write_tree([".data/a.txt"])
    for source in forms():
        refused(f"{PREPROCESS} {source}", r"hidden files or folders \(.*\.data\)")
    for named in ("corpus/.data", "'corpus/.data/**'", "'corpus/.data/*.txt'"):
        assert read(named) == ([".data/a.txt"], {})


def test_bad_input_is_counted_by_cause():
    write_tree(["a.7z", "b.jsonl.gz"])
    lines = [b'{"text": "a"}', b"junk", b"[]", b'{"body": ""}', b'{"text": 1}', b'{"text": "\xe9"}']
    Path("corpus/c.jsonl").write_bytes(b"\n".join(lines))
    said = deepy(f"{PREPROCESS} corpus --skip-bad")
    assert [line.partition(" were")[0] for line in said.splitlines() if "; the first" in line] == [
        "1 files in an unsupported format",
        "1 corrupt files or ends of files",
        "2 lines that are not a JSON object",
        "1 records or files without the key",
        "1 records with an unusable value",
        "1 texts that are not UTF-8",
    ]


def test_a_list_of_strings_is_one_document_only_if_asked():
    write_texts("a.jsonl", [["a", "b"]])
    parquet.write_table(pa.table({"text": [["a", "b"]]}), "a.parquet")
    for name in ("a.jsonl", "a.parquet"):
        refused(f"{PREPROCESS} {name}", f'{name}, .* 1: "text" is a list .* --join-lists')
        assert read(f"{name} --join-lists") == (["a\n\nb"], {})
    deepy("train-tokenizer --input a.jsonl --join-lists --vocab-size 260 --output t.json")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_text_that_is_full_of_nuls_is_named(encoding):
    Path("a.txt").write_text("plain text", encoding)
    Path("ru.txt").write_text("\u043e\u0434\u0438\u043d \u0434\u0432\u0430 " * 3, encoding)
    Path("a.jsonl").write_text('{"text": "plain text"}\n', encoding)
    write_texts("inside.jsonl", ["plain text".encode(encoding).decode()])
    for name in ("a.txt", "ru.txt", "a.jsonl", "inside.jsonl"):
        refused(f"{PREPROCESS} {name}", f"{name}, line 1: .* NUL characters.* UTF-16")


def test_a_stray_nul_is_text():
    write_texts("a.jsonl", texts := ["a\0b", "long " * 40 + "\0\0"])
    assert read("a.jsonl") == (texts, {})
