"""CSV, TSV and JSON arrays, as programs and spreadsheets write them."""

import csv
import gzip
import io
import json
import tracemalloc
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.errors import UserError
from megatron.preprocessing.formats import json_array
from megatron.preprocessing.reading import TextCorpus
from tests.preprocessing.commands import BYTES, deepy, documents, refused
from tests.preprocessing.test_corpus_formats import texts_of

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
TEXTS = ["NA", "null", "007", "1.10", 'caf\xe9, "two"; three\nfour', " spaced ", "text"]


def table(texts=TEXTS, header=("id", "text", "note"), **dialect):
    content = io.StringIO()
    rows = [header, *([number, text, ""] for number, text in enumerate(texts))]
    csv.writer(content, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return content.getvalue()


SAVED = {
    "clean": table(),
    "byte-order mark": "\ufeff" + table(),
    "crlf": table().replace("\n", "\r\n"),
    "cr": table().replace("\n", "\r"),
    "semicolons": table(delimiter=";"),
    "tabs": table(delimiter="\t"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "sep line": "sep=;\n" + table(delimiter=";"),
    "unusual sep": "\ufeffsep=^\r\n" + table(delimiter="^"),
    "empty rows": "\n,,\n" + table().replace("\n1,", "\n,,\n \n\n1,") + ",,\n\n",
    "header case": table(header=("ID", "Text ", "Note")),
    "two-line name": table(header=("id", "text", "a\nnote")),
    "no last newline": table().rstrip("\n"),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_csv_gives_the_same_texts_however_it_was_saved(way):
    assert texts_of("a.csv", SAVED[way].encode()) == TEXTS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (table().encode("cp1252"), "row 6: the text is not UTF-8, and may be Windows-1252"),
        (table().encode("utf-16"), "is probably UTF-16"),
        (table().encode("utf-16-be"), "is probably UTF-16"),
        (b"id,body\n1,a\n", r"""no column "text": its first row is \['id', 'body'\]"""),
        (b",body\n0,text\n1,b\n", 'no column "text"'),
        (b"Our texts,\nid,text\n1,a\n", "Our texts.* put the header first"),
        (b"id, text\n1, a\n", r"its first row is \['id', ' text'\]"),
        (b",type,body\n0,text,a\n1,text,b\n", 'no column "text"'),
        (b"text,text\na,b\n", 'several columns named "text"'),
        (b"id,text\n1,a\n2,b, c\n", "row 3: the header has 2 cells, and this row has 3"),
        (b"text\na, b\n", "row 2: .* `sep=;`"),
        (b'id,text\n1,"a\n2,b\n', "row 2: a quotation mark is out of place or never closed"),
        (b'id,text\n1,"a\n' + b"2,b\n" * 2**20, "row 2: a quotation mark is never closed"),
        (b"id,text\n1," + b"x" * 2**20 + b"\n", "row 2: the document is over 1 MiB"),
        (b"id,text\n", "holds no documents"),
        (b"", "holds no documents"),
    ],
    ids=range(16),
)
def test_a_bad_csv_is_named(content, message):
    with pytest.raises(UserError, match=f"a.csv.*{message}"):
        texts_of("a.csv", content, max_line_mib=1)


def test_bad_rows_are_skipped_one_by_one_and_a_cut_row_is_not_read():
    content = b'id,text\n1,a\n2,\xe9\n3,"b"c\n4,d,e\n\xe9,f\n6,cut short'
    errors = []
    assert texts_of("a.csv.gz", gzip.compress(content, 0)[:-11], skip=errors.append) == ["a", "f"]
    assert [error.split(":")[0] for error in errors] == [f"a.csv.gz, row {n}" for n in (3, 4, 5, 7)]


def test_the_rows_that_an_open_quotation_mark_swallows_are_counted():
    Path("a.csv").write_text('id,text\n1,a\n2,"b\n' + "3,c\n" * 50 + '4,"d"\n5,e\n6,f,g\n')
    said = deepy(f"preprocess {BYTES} --input a.csv --output-prefix p --skip-bad")
    assert documents("p_text_document") == ["a", "e"]
    assert "51 lines after a quotation mark" in said and "row 56: the header has 2" in said


def test_a_tsv_without_quoting_has_a_format_of_its_own():
    Path("a.tsv").write_text('text\tlabel\n"Hi," she said\t1\n"all"\t0\n')
    command = f"preprocess {BYTES} --input a.tsv --output-prefix p"
    refused(command, "a.tsv, row 2: .* --format raw-tsv")
    deepy(f"{command} --format raw-tsv")
    assert documents("p_text_document") == ['"Hi," she said', '"all"']


def test_a_document_may_have_many_megabytes():
    texts = ["a", 'a "line", or two\n' * 300_000, "b"]
    assert texts_of("a.csv", table(texts).encode()) == texts
    assert texts_of("a.json", json.dumps([{"text": text} for text in texts]).encode()) == texts


_TEXTS = st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\0")).map("x".__add__))


@settings(max_examples=60)
@given(_TEXTS.filter(bool), st.sampled_from(",;\t|"), st.sampled_from(["\n", "\r\n"]))
def test_any_texts_survive_a_csv(texts, delimiter, ending):
    content = table(texts, delimiter=delimiter, lineterminator=ending)
    assert texts_of("a.csv", content.encode()) == texts


@settings(max_examples=60)
@given(_TEXTS.filter(bool), st.sampled_from([None, 1]), st.booleans(), st.integers(1, 40))
def test_any_texts_survive_a_json_array_in_windows_of_any_size(texts, indent, escaped, size):
    records = [{"a": [float("-inf"), None, 10**30], "text": text, "b": 1.5e-7} for text in texts]
    content = json.dumps(records, indent=indent, ensure_ascii=escaped).replace("\n", "\r\n")
    with mock.patch.object(json_array, "WINDOW_CHARACTERS", size):
        assert texts_of("a.json", f"\ufeff {content}\n".encode()) == texts


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'[{"text": "a"},\n{"text": "b"},\n]', "line 3: the JSON array is broken .* at item 3"),
        (b'[{"text": "a"}\n{"text": "b"}]', "line 2: .* at item 2 .Expecting ',' or ']'"),
        (b'[{"text": "a"},', "cut short at item 2"),
        (b'[{"text": "a"}]\n[{"text": "b"}]', "line 2: .*More follows the array's end"),
        (b'[{"text": "a"}, "b"]', "item 2: expected an object"),
        (b'[{"text": "a"}, {"body": "b"}]', 'item 2: there is no key "text"'),
        (b'[{"text": "\\ud83d"}]', "item 1: the text holds half of a surrogate pair"),
        (b'[{"text": "caf\xe9"}]', "item 1: byte 14 is not UTF-8"),
        (b'[{"text": "' + b"x" * 2**20 + b'"}]', "item 1: the document is over 1 MiB"),
        (b'[{"text": "' + b"x" * 2**23, "item 1 and all after it: the document is over 1 MiB"),
        (b'{\n"data": [{"text": "a"}]}', "line 1: a JSON object starts here and spans several"),
        (b"[ ]", "holds no documents"),
    ],
    ids=range(12),
)
def test_a_bad_json_array_is_named(content, message):
    with pytest.raises(UserError, match=f"a.json.*{message}"):
        texts_of("a.json", content, max_line_mib=1)


@pytest.mark.parametrize("name", ["a.json", "a.csv"])
def test_memory_does_not_grow_with_the_file(name):
    texts = ["word " * 2000] * 3000
    records = [{"text": text} for text in texts]
    Path(name).write_text(table(texts) if name == "a.csv" else json.dumps(records))
    tracemalloc.start()
    count = sum(1 for _ in TextCorpus([Path(name)]).texts())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == len(texts) and peak < Path(name).stat().st_size / 3
