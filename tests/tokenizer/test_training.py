"""`deepy train-tokenizer`: special tokens, and a cost that is linear in a document's length."""

import random
import string
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from megatron.tokenizer import bpe_training
from tests.preprocessing.commands import deepy, refused, write_texts

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
TRAIN = "train-tokenizer --input a.jsonl --output tokenizer.json --vocab-size"
DEEPY = Path(__file__).parents[2] / "deepy.py"


def test_special_tokens_are_reserved_and_transformers_keeps_them_whole():
    from transformers import PreTrainedTokenizerFast

    write_texts("a.jsonl", [f"the cat number {n} sat" for n in range(200)])
    refused(f"{TRAIN} 258 --special-tokens <a> <b>", "ask for at least 259")
    refused(f"{TRAIN} 280 --special-tokens x", "'x' cannot be a special token")
    assert "280 tokens" in deepy(f"{TRAIN} 280 --special-tokens <|open|> <|endoftext|> <|close|>")
    theirs = PreTrainedTokenizerFast(tokenizer_file="tokenizer.json")
    ids = theirs("<|open|>the cat<|close|><|endoftext|>")["input_ids"]
    assert (ids[0], ids[3:]) == (1, [2, 0])
    assert theirs.decode(ids, skip_special_tokens=True) == "the cat"


def test_cutting_documents_gives_the_tokenizer_of_whole_ones():
    texts = ["".join(topics.values())[:100_000]]
    with mock.patch.object(bpe_training, "_pieces", iter):
        whole = bpe_training.train_byte_level_bpe(texts, 600)
    assert bpe_training.train_byte_level_bpe(texts, 600).to_str() == whole.to_str()


@given(st.text("ab1'.s \n\t\r\x1c\xa0\u4e00", min_size=1, max_size=30))
def test_a_cut_falls_between_words(unit):
    text = (unit + "a b") * (3 * bpe_training.LONGEST_PIECE // (len(unit) + 3))
    split = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str
    pieces = list(bpe_training._pieces([text]))
    assert max(map(len, pieces)) <= bpe_training.LONGEST_PIECE
    assert [word for piece in pieces for word, _ in split(piece)] == [w for w, _ in split(text)]


def cost_of(text):
    """The CPU seconds and the peak KiB of the command."""
    Path("a.txt").write_text(text)
    command = [sys.executable, DEEPY, *f"{TRAIN} 2000 --overwrite --input a.txt".split()]
    # A fresh parent, as a child's peak counts the memory of the process that forked it.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "used = resource.getrusage(resource.RUSAGE_CHILDREN); print(used.ru_utime, used.ru_maxrss)"
    )
    said = subprocess.check_output([sys.executable, "-c", measure, *command], text=True)
    return [float(figure) for figure in said.split()[-2:]]


@pytest.mark.slow
def test_a_huge_document_or_word_costs_no_more_than_its_length():
    words = "".join(topics.values()).encode("ascii", "ignore").decode()
    (_, small), (_, large) = (cost_of((words * 99)[:size]) for size in (2**20, 2**23))
    assert large - small < 10 * 2**13
    word = "".join(random.Random(0).choices(string.ascii_lowercase, k=10**6))
    (short, _), (long, _) = cost_of(word[: 10**5]), cost_of(word)
    assert long < 15 * short
