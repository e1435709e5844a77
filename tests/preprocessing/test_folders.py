"""Source trees, data sets with their side files, and the folders of `save_to_disk`."""

import gzip
import io
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.preprocessing.commands import deepy, documents, refused, write_texts
from tests.preprocessing.test_skips import PREPROCESS, forms, read

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
SOURCES = {
    "README.md": "# About",
    "package.json": '{\n  "name": "it"\n}\n',
    "Makefile": "all:",
    "src/main.c": "int main;",
    "src/page.html": "<p>",
    "src/names.json": '["a", "b"]',
    "src/book.ipynb": '{"cells": []}',
    "src/read.csv.js": "let a",
    "src/tool.py": "pass",
    "tests/run": "#!/bin/sh",
    "tests/test_tool.py": "assert 1",
}


def write(files):
    for name, content in files.items():
        Path("corpus", name).parent.mkdir(parents=True, exist_ok=True)
        Path("corpus", name).write_bytes(content.encode() if isinstance(content, str) else content)


def test_a_checkout_gives_its_text_files_and_counts_the_rest():
    binaries = {"logo.png": PNG, "src/a.o": bytes(99), "src/old.c": b"caf\xe9", "a.txt": b"\xff"}
    write(SOURCES | binaries | {".git/HEAD": "ref", "tests/table.csv": "a,b\n1,2\n"})
    expected = sorted(SOURCES.values()), {"files": 4, "hidden": 1, "data": 1}
    for source in forms():
        assert read(source) == expected
    assert read(" ".join(map(str, Path("corpus").glob("[!.]*"))))[0] == expected[0]  # corpus/*
    assert read("'corpus/**/*.py' 'corpus/**/*.html'")[0] == ["<p>", "assert 1", "pass"]
    assert read("corpus --format text")[0] == sorted([*SOURCES.values(), "a,b\n1,2\n"])
    refused(f"{PREPROCESS} corpus/src/old.c", "old.c, line 1: the text is not UTF-8")


@pytest.mark.parametrize("sources", [{}, SOURCES], ids=["alone", "among source code"])
def test_a_compressed_text_needs_no_other_ending(sources):
    write(sources | {"NEWS.Debian.gz": gzip.compress(b"news"), "a.o.GZ": gzip.compress(PNG)})
    for source in forms():
        assert read(source) == (sorted([*sources.values(), "news"]), {"files": 1})
    assert read("corpus/NEWS.Debian.gz") == (["news"], {})
    write({"00000.gz": gzip.compress(b'{"body": "a"}\n{"body": "b"}\n')})
    refused(f"{PREPROCESS} corpus", "00000.gz holds JSON Lines")


def test_a_compressed_file_beside_records_is_neither_text_nor_skipped():
    write({"a.csv": "text\na\n", "b.gz": gzip.compress(b"text\nb\n")})
    refused(f"{PREPROCESS} corpus", "b.gz is in an unsupported format")


def test_the_summary_counts_a_file_as_taken_only_if_it_gave_a_document():
    write({"a.pyc": PNG, "__init__.py": "", "b.py": "pass", "inputrc.arrows": "# keys"})
    for source in forms():
        assert read(source) == (["# keys", "pass"], {"files": 1})
        assert re.search(
            r"\n2 files were taken .*(b\.py|arrows)\n", deepy(f"{PREPROCESS} {source}")
        )


def test_a_large_binary_is_skipped_and_a_large_text_is_not():
    write({"a.py": (text := "x" + "\xe9" * 2**17), "model.pt": PNG * 2**18})
    assert read("corpus --max-line-mib 1") == ([text], {"files": 1})
    write({"0.py": "x" * 2**21})
    refused(f"{PREPROCESS} corpus --max-line-mib 1", "0.py: the document is over 1 MiB")


def test_a_broken_link_is_an_error_only_if_it_is_named_as_data():
    write({"a.py": "pass"})
    Path("corpus/build").symlink_to("gone")
    assert read("corpus") == (["pass"], {"repeated": 1})
    Path("corpus/a.jsonl").symlink_to("gone")
    refused(f"{PREPROCESS} corpus", "cannot read corpus/a.jsonl")


def test_records_among_source_files_stay_records():
    write({"README.md": "About", "code/a.py": "a", "code/b.py": "b"})
    write_texts("corpus/web/a.jsonl", ["c", "d"])
    write_texts("corpus/code/a.json", ["e"])
    for source in forms():
        assert read(source) == (list("abcde"), {"READMEs": 1})


def test_a_data_set_gives_only_its_records_and_a_wrong_key_is_an_error():
    write({"README.md": "About", "load.py": "pass", "a.png": PNG, "b.png": PNG})
    write({"dataset_infos.json": '{"default": {}}', "data/a.csv": "text\na\n"})
    for source in forms():
        assert read(source) == (["a"], {"READMEs": 1, "other": 4})
        refused(f"{PREPROCESS} {source} --jsonl-keys body", 'a.csv has no column "body"')
    assert read("'corpus/*.py' corpus/data")[0] == ["a", "pass"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "body\n" + "words\n" * 9, 'a.csv has no column "text"'),
        ("a.json", json.dumps([{"body": "words"}] * 9), 'item 1: there is no key "text"'),
        ("a.jsonl", '{"text": null}\n' + '{"text": "a"}\n' * 9, 'line 1: "text" is null'),
    ],
    ids=["csv", "json", "jsonl"],
)
def test_a_data_set_with_scripts_is_not_taken_for_test_data(name, content, message):
    write({name: content, "load.py": "pass", "fetch.sh": "true"})
    for source in forms():
        with pytest.raises(SystemExit, match="2"):
            deepy(f"{PREPROCESS} {source}", said := io.StringIO())
        assert message in said.getvalue()


def test_keys_and_credentials_in_a_checkout_are_read_only_if_named():
    secrets = ["deploy/id_rsa", "tls/server.key", "a.pem", "prod.env", "credentials.json"]
    write({"a.py": "pass", "credentials.py": "import os"} | dict.fromkeys(secrets, "hush"))
    for source in forms():
        assert read(source) == (["import os", "pass"], {"files": 5})
    assert read("corpus/a.pem")[0] == ["hush"]


def test_format_names_files_without_an_ending_and_pipes():
    write_texts("corpus/part-00000", ["a", "b"])
    write({"README.md": "About"})
    for source in forms():
        assert read(f"{source} --format jsonl") == (["a", "b"], {"READMEs": 1})
    reading, writing = os.pipe()
    os.write(writing, b"text\nc\n")
    os.close(writing)
    refused(f"{PREPROCESS} /dev/fd/{reading}", "unsupported format.* --format")
    assert read(f"/dev/fd/{reading} --format csv")[0] == ["c"]
    os.close(reading)


def test_a_parquet_folder_is_read_without_its_metadata():
    table, parts = pa.table({"text": ["a", "b"], "year": [1, 2]}), []
    parquet.write_to_dataset(table, "corpus", ["year"], metadata_collector=parts)
    parquet.write_metadata(table.schema.remove(1), "corpus/_common_metadata")
    parquet.write_metadata(table.schema.remove(1), "corpus/_metadata", parts)
    write({"_SUCCESS": "", "_committed_123": "{}"})
    assert read("corpus") == (["a", "b"], {"system": 4})


def test_a_saved_data_set_gives_what_load_from_disk_gives():
    datasets = pytest.importorskip("datasets")
    train, test = (datasets.Dataset.from_dict({"text": list(texts)}) for texts in ("cab", "xy"))
    datasets.DatasetDict(train=train, test=test).save_to_disk(
        "both", num_shards={"train": 3, "test": 1}
    )
    for source in ("both", "'both/*'", "."):
        refused(f"{PREPROCESS} {source}", "2 splits. Name .*both/train, .*both/test")
    loaded = datasets.load_from_disk("both/train")
    loaded.map(lambda row: {"text": "cached"})
    assert "1 files that a saved data set's state.json does" in deepy(f"{PREPROCESS} both/train")
    assert documents("out/p_text_document") == list(loaded["text"]) == list("cab")
    datasets.DatasetDict(test=test).save_to_disk("one")
    assert read("one") == (["x", "y"], {})
    Path("both/train/data-00001-of-00003.arrow").unlink()
    refused(f"{PREPROCESS} both/train", "state.json names .*data-00001.*, which is missing")


def test_files_of_several_splits_get_a_warning():
    for name in ("train-00000", "train-00001", "test-00000"):
        write_texts(f"test/{name}.jsonl", [name])
    assert "several splits" in deepy(f"{PREPROCESS} test")
    assert "several splits" not in deepy(f"{PREPROCESS} 'test/train-*'")


def test_local_text_formats_import_no_table_or_network_library():
    write({"a.csv": "text\na\n", "b.json": json.dumps([{"text": "b"}])})
    shutil.copy(__file__, "c.py")
    script = f"""from megatron.launch.cli import main; import sys
main({[*PREPROCESS.split(), "corpus", "c.py"]})
print({{"pyarrow", "datasets", "fsspec", "pandas", "torch"}} & sys.modules.keys())"""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    said = subprocess.check_output([sys.executable, "-c", script], text=True, env=environment)
    assert "3 documents" in said and said.endswith("set()\n")
