"""Token files of Megatron-LM and datatrove, written by hand and by the libraries themselves."""

import importlib.metadata
import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.data import IGNORED_LABEL, Samples, TokenFile, write_token_file
from megatron.data.files import token_file
from megatron.data.files.joined import open_documents, prefixes_at
from megatron.errors import UserError
from tests.data.helpers import VOCAB_SIZE, make_plan, numbered_documents, read, write
from tests.data.test_phases import resumed

TEXTS = numbered_documents([3, 9, 2, 4, 7, 1, 6, 5] * 2)
MEGATRON_DTYPES = ["u1", "i1", "i2", "i4", "i8", "f8", "f4", "u2"]  # in the order of their codes


def documents_of(name):
    file = open_documents(str(name), None)
    return [file[number].tolist() for number in range(len(file))]


def write_megatron(prefix, documents, dtype="u2", modes=False, boundaries=None):
    """Each document is a list of sentences."""
    sentences = [sentence for document in documents for sentence in document]
    lengths = np.array([*map(len, sentences)], "<i4")
    offsets = (lengths.cumsum() - lengths).astype("<i8") * np.dtype(dtype).itemsize
    boundaries = np.array(boundaries or [0, *np.cumsum([*map(len, documents)])], "<i8")
    head = struct.pack("<QBQQ", 1, MEGATRON_DTYPES.index(dtype) + 1, len(lengths), len(boundaries))
    arrays = b"".join([lengths, offsets, boundaries, bytes(len(lengths) * modes)])
    Path(f"{prefix}.idx").write_bytes(b"MMIDIDX\0\0" + head + arrays)
    np.array([token for ids in sentences for token in ids], dtype).tofile(f"{prefix}.bin")
    return str(prefix)


def write_datatrove(path, documents, width=2, metadata=None, scored=None):
    tokens = np.concatenate(documents)
    tokens.astype(f"<u{width}").tofile(path)
    np.cumsum([*map(len, documents)]).astype("<u8").tofile(f"{path}.index")
    if metadata:
        Path(f"{path}.metadata").write_text(f"{metadata}\n{len(tokens)}\n")
    if scored:
        scored(tokens).tofile(f"{path}.loss")
    return str(path)


def in_sentences(documents):
    return [[ids[at : at + 2] for at in range(0, len(ids), 2)] for ids in documents]


@settings(max_examples=60)
@given(
    st.lists(st.lists(st.lists(st.integers(0, 127), min_size=1), max_size=3), min_size=2),
    st.sampled_from(MEGATRON_DTYPES),
    st.booleans(),
)
def test_megatron_sentences_are_joined(tmp_path_factory, documents, dtype, modes):
    prefix = write_megatron(tmp_path_factory.mktemp("lm") / "a", documents, dtype, modes)
    expected = [[token for ids in each for token in ids] for each in documents if each]
    assert documents_of(prefix) == expected


@pytest.mark.parametrize("boundaries", [[0], [0, len(TEXTS)], [0, 2, 4], "fairseq"])
def test_an_index_without_usable_boundaries_has_a_document_for_each_sequence(tmp_path, boundaries):
    index = Path(write(tmp_path / "a", TEXTS) + ".idx")
    if boundaries == "fairseq":
        index.write_bytes(index.read_bytes()[:26] + index.read_bytes()[34:][: 12 * len(TEXTS)])
    else:
        write_megatron(tmp_path / "a", [[ids] for ids in TEXTS], boundaries=boundaries)
    assert documents_of(tmp_path / "a") == TEXTS


def test_a_run_that_read_sentences_goes_on_reading_them(tmp_path):
    documents = in_sentences(TEXTS)
    prefix = write_megatron(tmp_path / "a", documents)
    joined = write(tmp_path / "joined", TEXTS)
    apart = write(tmp_path / "apart", [ids for document in documents for ids in document])

    def samples(name, **keys):
        return read(make_plan(data_path=name, **keys), range(30))

    assert samples(prefix) == samples(joined) != samples(apart)
    assert samples(prefix, sample_order="neox") == samples(apart, sample_order="neox")
    earlier = make_plan(data_path=apart)
    assert read(resumed(earlier, 5, data_path=prefix), range(30)) == samples(apart)


@pytest.mark.parametrize("order", ["neox", "whole_epochs"])
def test_a_run_that_read_sentences_keeps_labels_that_mark_no_documents(tmp_path, order):
    sentences = [ids for document in in_sentences(TEXTS) for ids in document]
    prefix = write_megatron(tmp_path / "a", in_sentences(TEXTS))
    keys = {"train_label_data_paths": [write(tmp_path / "l", sentences)], "sample_order": order}
    earlier = make_plan(train_data_paths=[write(tmp_path / "apart", sentences)], **keys)
    later = resumed(earlier, 5, train_data_paths=[prefix], **keys)
    assert read(later, range(30)) == read(earlier, range(30))


def test_gpt_neox_order_reads_sentences_from_a_folder_too(tmp_path):
    (tmp_path / "d").mkdir()
    write_megatron(tmp_path / "d/a", in_sentences(TEXTS[:5]))
    write_megatron(tmp_path / "d/b", in_sentences(TEXTS[5:]))
    whole = write_megatron(tmp_path / "whole", in_sentences(TEXTS))
    plans = [make_plan(data_path=name, sample_order="neox") for name in (whole, f"{tmp_path}/d")]
    assert read(plans[0], range(30)) == read(plans[1], range(30))


def test_a_folder_named_for_labels_gives_its_label_files(tmp_path):
    for name, texts in [("a", TEXTS[:5]), ("b", TEXTS[5:])]:
        write(tmp_path / f"d/{name}_text_document", texts)
        odd = [[token if token % 2 else IGNORED_LABEL for token in ids] for ids in texts]
        write_token_file(tmp_path / f"d/{name}_label_document", odd, 1 << 20)
    plan = make_plan(train_data_paths=[f"{tmp_path}/d"], train_label_data_paths=[f"{tmp_path}/d"])
    labels = Samples(plan, "train", VOCAB_SIZE).read(np.arange(9)).labels
    assert set(labels[labels != IGNORED_LABEL] % 2) == {1}


def test_a_folder_with_both_parts_and_their_merge_is_refused(tmp_path):
    texts = numbered_documents([40] * 6)
    write(tmp_path / "a", texts[:2])
    write(tmp_path / "b", [texts[0], *texts[2:]])  # it only begins alike
    assert len(documents_of(tmp_path)) == 7
    write(tmp_path / "all", documents_of(tmp_path))
    with pytest.raises(UserError, match=r"all begins with the documents of .*/a,"):
        documents_of(tmp_path)


@pytest.mark.parametrize("place", ["disk", "store"])
def test_a_last_slash_tells_a_folder_from_a_prefix_of_its_name(request, tmp_path, place):
    url, folder = request.getfixturevalue("s3")[:2] if place == "store" else [tmp_path] * 2
    for name, texts in [("web", TEXTS[:4]), ("web/a", TEXTS[4:9]), ("web/b", TEXTS[9:])]:
        write(folder / name, texts)
    write(folder / "web/empty", [])
    assert documents_of(f"{url}/web") == TEXTS[:4]
    [source] = make_plan(data_path=f"{url}/web/").sets["train"].sources
    assert documents_of(source.prefix) == TEXTS[4:]


@pytest.mark.parametrize("metadata", [None, "gpt2", "gpt2|{0}", "Unknown Tokenizer|{0}|{0}"])
@pytest.mark.parametrize("width", [2, 4])
def test_datatrove_tokens_of_both_widths(tmp_path, monkeypatch, width, metadata):
    monkeypatch.setattr(token_file, "CACHED_INDEX_BYTES", 0)
    path = write_datatrove(tmp_path / "a.ds", TEXTS, width, metadata and metadata.format(width))
    assert documents_of(path) == documents_of(tmp_path) == TEXTS
    named = TokenFile(path).format.tokenizer_name(path)
    assert named == ("gpt2" if "gpt2" in (metadata or "") else None)


@pytest.mark.parametrize(
    ("ending", "size", "message"),
    [
        ("", 2 * sum(map(len, TEXTS)), r"a\.ds is cut short"),
        (".index", 13, r"a\.ds\.index is cut short"),
        (".index", 16, r"a\.ds does not belong to its index"),
        (".loss", 5, r"a\.ds\.loss is cut short"),
    ],
)
def test_a_damaged_datatrove_file_is_named(tmp_path, ending, size, message):
    path = write_datatrove(tmp_path / "a.ds", TEXTS, 4, "gpt2|4", lambda ids: ids > 0)
    os.truncate(path + ending, size)
    with pytest.raises(UserError, match=message):
        make_plan(data_path=path)


@pytest.mark.parametrize("pack_impl", ["packed", "best_fit"])
@pytest.mark.parametrize("place", ["disk", "store"])
def test_a_folder_is_one_corpus_and_its_masks_count(request, tmp_path, place, pack_impl):
    url, folder = request.getfixturevalue("s3")[:2] if place == "store" else [tmp_path] * 2
    for name, part in [("0.ds", TEXTS[:5]), ("1.ds", TEXTS[5:])]:
        write_datatrove(folder / name, part, scored=lambda ids: ids % 3 > 0)
    merged = write(tmp_path / "merged" / "all", TEXTS)

    def rows(name):
        plan = make_plan(data_path=str(name), split="3,1", pack_impl=pack_impl)
        return Samples(plan, "train", VOCAB_SIZE).read(np.arange(40))

    tokens, labels, _ = rows(merged)
    for name in (url, f"{url}/*.ds"):
        assert (rows(name).tokens == tokens).all()
        assert (rows(name).labels == np.where(labels % 3, labels, IGNORED_LABEL)).all()
    (folder / "1.ds.loss").unlink()
    with pytest.raises(UserError, match=r"0\.ds has a loss mask, but .*1\.ds has none"):
        rows(url)


def test_names_find_their_token_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("d/a_document", "d/a_label_document", "d/sub/b_document", "d[1]/c", "d/.hidden"):
        write(name, TEXTS)
    write_datatrove("d/e.ds", TEXTS, metadata="gpt2|2")
    assert prefixes_at("d/") == ["d/a_document", "d/a_label_document", "d/e.ds"]
    assert prefixes_at("d/**/[ab]_document") == ["d/a_document", "d/sub/b_document"]
    assert prefixes_at("d/e.ds.index") == prefixes_at("d/*.ds") == ["d/e.ds"]
    assert prefixes_at("d[1]") == prefixes_at("d[1]/c.bin") == ["d[1]/c"]
    assert documents_of("d") == TEXTS * 2
    with pytest.raises(UserError, match=r"data_path: there is no \.bin/\.idx pair or \.ds file"):
        make_plan(data_path="d/x*")


def test_a_changed_file_in_a_folder_stops_the_run_and_a_touched_one_does_not(tmp_path):
    for name in "ab":
        write(tmp_path / "d" / name, TEXTS)
    samples = Samples(make_plan(data_path=f"{tmp_path}/d"), "train", VOCAB_SIZE)
    before = samples.read(np.arange(30)).tokens
    os.utime(tmp_path / "d/b.bin", (1, 1))
    assert (samples.read(np.arange(30)).tokens == before).all()
    os.truncate(tmp_path / "d/b.bin", 0)
    with pytest.raises(UserError, match=r"b\.bin is cut short"):
        samples.read(np.arange(30))


# NVIDIA's package has the name of ours, so it gets its own process. Only this module is imported.
_WRITE_WITH_MEGATRON = """
import json, sys, types, numpy, torch
root, folder, documents = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
for name in ("megatron", "megatron.core", "megatron.core.datasets", "megatron.core.utils"):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [f"{root}/{name.replace('.', '/')}"]
sys.modules["megatron.core.utils"].log_single_rank = print
from megatron.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder
for kind in DType:
    for modes in (False, True):
        prefix = f"{folder}/{kind.name}{modes}"
        builder = IndexedDatasetBuilder(f"{prefix}.bin", getattr(numpy, kind.name), modes)
        for each in documents:
            builder.add_document(sum(each, []), [*map(len, each)], [0] * len(each))
        builder.finalize(f"{prefix}.idx")
"""


@pytest.mark.slow
def test_files_that_megatron_core_wrote(tmp_path):
    place = os.environ.get("DEEPY_MEGATRON_CORE", str(tmp_path))
    found = [*importlib.metadata.distributions(name="megatron-core", path=[place])]
    if not found:
        pytest.skip("DEEPY_MEGATRON_CORE does not name a `pip install --target` of megatron-core")
    arguments = [place, tmp_path, json.dumps(in_sentences([*TEXTS[:4], [], *TEXTS[4:]]))]
    subprocess.run([sys.executable, "-c", _WRITE_WITH_MEGATRON, *arguments], check=True)
    prefixes = prefixes_at(str(tmp_path))
    assert len(prefixes) == 2 * len(MEGATRON_DTYPES)
    assert all(documents_of(prefix) == TEXTS for prefix in prefixes)


@pytest.mark.parametrize("vocab_size", [100, 70_000])
def test_files_that_datatrove_wrote(tmp_path, vocab_size):
    steps = pytest.importorskip("datatrove.pipeline.tokens")
    from datatrove.data import Document
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({f"w{id_}": id_ for id_ in range(vocab_size)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(name := str(tmp_path / "tokenizer.json"))
    expected = [[vocab_size - token for token in ids] + [0] for ids in TEXTS if len(ids) > 1]
    texts = [" ".join(f"w{token}" for token in ids[:-1]) for ids in expected]
    skipped = [{"no_loss_ranges": [(0, text.index(" ") + 1)]} for text in texts]
    documents = [
        Document(text, "id", metadata=each) for text, each in zip(texts, skipped, strict=True)
    ]
    keys = {"tokenizer_name_or_path": name, "eos_token": "w0"}
    options = {"save_loss_metadata": True, "max_tokens_per_file": 20, "seed": 0}
    steps.DocumentTokenizer(f"{tmp_path}/ds", **keys, **options).run(documents)
    steps.DocumentTokenizerMerger(f"{tmp_path}/ds", f"{tmp_path}/merged", "all").run()
    steps.MegatronDocumentTokenizer(f"{tmp_path}/lm", **keys).run(documents)

    for folder in ("ds", "merged", "lm"):
        assert sorted(documents_of(tmp_path / folder)) == sorted(expected)
    shuffled = open_documents(f"{tmp_path}/ds", None)
    assert len(shuffled.parts) > 1
    assert shuffled.parts[0].format.tokenizer_name(shuffled.parts[0].prefix) == name
    for number, length in enumerate(shuffled.lengths):
        assert shuffled.mask[number].tolist() == [0] + [1] * (length - 1)
