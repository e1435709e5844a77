"""The data commands never replace their input, and other work only under --overwrite."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from megatron.data import TokenFile, write_token_file
from megatron.preprocessing import blocks, preprocess, token_output
from megatron.storage.atomic import scratch_folder
from megatron.storage.outputs import Receipt
from tests.preprocessing.commands import (
    BYTES,
    deepy,
    documents,
    names_in,
    refused,
    snapshot,
    write_texts,
)

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
TEXTS = [f"the cat number {n} sat" for n in range(300)]
PREPROCESS = f"preprocess {BYTES} --output-prefix out/p --input"
TRAIN = "train-tokenizer --vocab-size 280 --input"


@pytest.mark.parametrize(
    "other",
    [
        ["a", "b", "c"],
        TEXTS[:3],
        [*TEXTS, "more"],
        [*TEXTS[:-1], TEXTS[-1].upper()],
        [TEXTS[0] + TEXTS[1], *TEXTS[2:]],
    ],
    ids=["another", "shorter", "longer", "edited", "the same tokens in other documents"],
)
def test_another_corpus_replaces_a_finished_one_only_when_told(other):
    write_texts("a.jsonl", TEXTS)
    deepy(f"{PREPROCESS} a.jsonl")
    write_texts("a.jsonl", other)
    refused(f"{PREPROCESS} a.jsonl", "out/p_text_document holds other tokens.* --overwrite")
    deepy(f"{PREPROCESS} a.jsonl --overwrite")
    assert documents("out/p_text_document") == other
    assert len(snapshot("out")) == 3


def test_the_same_tokens_are_left_alone_whoever_wrote_them():
    write_texts("a.jsonl", TEXTS)
    write_token_file("out/p_text_document", [list(text.encode()) for text in TEXTS], 512)
    before = snapshot("out")
    deepy(f"{PREPROCESS} a.jsonl")
    assert before.items() < snapshot("out").items()  # it has gained a record
    Path("out/p_text_document.idx").unlink()  # as a kill can leave it
    deepy(f"{PREPROCESS} a.jsonl")
    assert documents("out/p_text_document") == TEXTS


def test_a_refusal_comes_at_the_first_difference_and_much_work_is_kept(monkeypatch):
    for module in (blocks, preprocess):
        monkeypatch.setattr(module, "BLOCK_BYTES", 100)
    monkeypatch.setattr(preprocess, "TOKENS_WORTH_KEEPING", 1000)
    write_texts("a.jsonl", TEXTS)
    deepy(f"{PREPROCESS} a.jsonl")
    Path("bad.jsonl").write_text("never reached")
    refused(f"{PREPROCESS} a.jsonl bad.jsonl --append-eod", "holds other tokens")
    write_texts("more.jsonl", ["more"])
    with pytest.raises(SystemExit):
        deepy(f"{PREPROCESS} a.jsonl more.jsonl")
    assert "resuming after" in deepy(f"{PREPROCESS} a.jsonl more.jsonl --overwrite")
    assert documents("out/p_text_document") == [*TEXTS, "more"]


def test_other_labels_for_the_same_tokens_are_other_work():
    write_texts("a.jsonl", ["q:a;b"])
    masked = f"preprocess-masked {BYTES} --input a.jsonl --output-prefix p --mask-before-token"
    for _ in range(2):
        deepy(f"{masked} {ord(':')}")
    refused(f"{masked} {ord(';')}", "p_label_document holds other tokens")
    deepy(f"{masked} {ord(';')} --overwrite")
    assert TokenFile("p_label_document")[0].tolist() == [-100] * 4 + [ord("b")]


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_no_input_is_replaced_under_any_name(link):
    write_texts("corpus.jsonl", TEXTS)
    for name in ("alias.json", "p_text_document.meta.json"):
        link("corpus.jsonl", name)
    for command in (
        f"{TRAIN} corpus.jsonl --output corpus.jsonl",
        f"{TRAIN} corpus.jsonl --output alias.json",
        f"{TRAIN} . --output corpus.jsonl",
        f"{PREPROCESS} corpus.jsonl --output-prefix p",
    ):
        refused(f"{command} --overwrite", "is part of the input")


@pytest.mark.parametrize("has_receipt", [True, False], ids=["ours", "an earlier release's"])
def test_a_tokenizer_is_replaced_only_by_itself(has_receipt):
    write_texts("a.jsonl", TEXTS)
    write_texts("b.jsonl", [text.upper() for text in TEXTS])
    deepy(f"{TRAIN} a.jsonl --output t.json")
    first = Path("t.json").read_bytes()
    if not has_receipt:
        Path(".t.json.deepy").unlink()
    refused(f"{TRAIN} b.jsonl --output t.json", "t.json holds other work")
    refused(f"{TRAIN} a.jsonl --output t.json --vocab-size 270", "t.json holds other work")
    refused(f"{TRAIN} a.jsonl --output b.jsonl", "b.jsonl exists, and is not this command's")
    Path("t.json").chmod(0o600)
    deepy(f"{TRAIN} a.jsonl --output t.json")
    assert Path("t.json").read_bytes() == first
    deepy(f"{TRAIN} b.jsonl --output t.json --overwrite")
    assert "CAT" in Path("t.json").read_text() and Path("t.json").stat().st_mode & 0o777 == 0o600


def test_other_work_is_refused_before_the_corpus_is_parsed():
    write_texts("a.jsonl", TEXTS)
    deepy(f"{TRAIN} a.jsonl --output t.json")
    Path("bad.jsonl").write_text("never parsed")
    refused(f"{TRAIN} bad.jsonl --output t.json", "t.json holds other work")


@pytest.mark.parametrize(
    ("name", "cause"), [("a.json", "earlier outputs"), ("a.jsonl", "other files")]
)
def test_a_tokenizer_in_its_corpus_folder_is_not_read_by_the_rerun(name, cause):
    write_texts(f"corpus/{name}", TEXTS)
    deepy(f"{TRAIN} corpus --output corpus/t.json")
    assert f"1 {cause}" in deepy(f"{TRAIN} corpus --output corpus/t.json")


@pytest.fixture
def parts():
    for name in "abc":
        write_token_file(f"d/{name}", [list(f"{name}{n}".encode()) for n in range(3)], 512)
    return [f"{name}{n}" for name in "abc" for n in range(3)]


def test_a_merge_replaces_no_other_corpus_and_no_input(parts):
    for _ in range(2):
        deepy("merge-data --input d --output-prefix all")
    refused("merge-data --input d/a --output-prefix all", "all holds other tokens")
    Path("link").symlink_to("d")
    for inputs in ("d", "d/a d/b", "link/a"):
        refused(f"merge-data --input {inputs} --output-prefix d/a --overwrite", "of the inputs")
    deepy("merge-data --input d/a --output-prefix all --overwrite")
    assert documents("all") == parts[:3]


def test_a_merge_takes_each_document_once(parts):
    Path("link").symlink_to("d")
    said = deepy("merge-data --input d ./d/a link/b.bin --output-prefix d/all")
    assert "skipped ./d/a: it is d/a under another name" in said
    for output in ("d/all", "d/again", "d/all", "elsewhere"):
        said = deepy(f"merge-data --input d --output-prefix {output}")
        assert documents(output) == parts
        assert "skipped d/all: it is an earlier merge of d/a" in said
    for rest in ("d/a d/b", "d/b d/c"):
        refused(f"merge-data --output-prefix x --input d/all {rest}", "would then come twice")


def test_a_copy_that_the_user_made_is_merged(parts):
    for ending in ("bin", "idx"):
        shutil.copy(f"d/a.{ending}", f"copy.{ending}")
    deepy("merge-data --input d/a copy --output-prefix twice")
    assert documents("twice") == parts[:3] * 2


def test_the_next_command_clears_what_a_killed_one_left(parts, monkeypatch):
    command = "merge-data --input d --output-prefix out/all"
    if not (child := os.fork()):
        monkeypatch.setattr(
            token_output.TokenOutput, "compare", lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        )
        try:
            deepy(command)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL and list(Path("out").glob(".*.partial"))
    Path("out/.all.bin.k3_x9abc.partial").mkdir()  # as earlier releases name it
    Path("out/mine.partial").touch()
    deepy(command)
    assert names_in("out") == ["all.bin", "all.idx", "mine.partial"]


def test_the_work_of_a_live_command_is_not_cleared(parts):
    with scratch_folder(Path("all.bin")) as folder:
        (folder / "draft").touch()
        refused("merge-data --input d --output-prefix all", "another job is writing all.bin")


def test_a_receipt_cannot_point_out_of_its_folder():
    Path("receipt").write_text(json.dumps({"../other": [0, 0], "own": [0, 0]}))
    assert Receipt.read(Path("receipt")).files == {}
