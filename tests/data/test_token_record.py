"""The record beside a token file, and the merging and verifying that read it."""

import struct
from pathlib import Path

import numpy as np
import pytest
import tiktoken
import tokenizers

from megatron.config.data import TokenizerConfig
from megatron.data.files import checksums, content
from megatron.data.files.token_file import TokenFile, record_path, write_token_file
from megatron.data.files.token_record import SEARCHED_WHOLE, check_token_file, read_record
from megatron.errors import UserError
from megatron.preprocessing.merge import find_prefixes, merge
from megatron.preprocessing.preprocess import PreprocessingJob, preprocess
from megatron.preprocessing.reading import TextCorpus
from megatron.tokenizer import END_OF_TEXT, build_tokenizer, train_byte_level_bpe
from megatron.tokenizer.base import spell_bytes

TEXT = "the quick brown foxes jump over the lazy dogs of Zo\xeb"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(content, "CHUNK", 2)


def trained(name, text=TEXT, added=()):
    backend = train_byte_level_bpe([text], 280)
    backend.add_special_tokens(list(added))
    backend.save(f"{name}.json")
    return TokenizerConfig(tokenizer_type="HFTokenizer", vocab_file=f"{name}.json")


def made_with(config, name="a", text=TEXT, append_eod=True):
    Path("a.txt").write_text(text, encoding="utf-8")
    preprocess(
        PreprocessingJob(TextCorpus([Path("a.txt")]), name, config, append_eod, False, 1), print
    )
    return TokenFile(f"{name}_text_document")


def check(file, config, **options):
    tokenizer = build_tokenizer(config)
    check_token_file(file, tokenizer, tokenizer.vocab_size, **options)


def test_only_the_same_vocabulary_is_accepted_in_whatever_format(monkeypatch):
    file = made_with(trained("maker", added=["<pad>"]))
    check(file, trained("fewer"))
    check(file, trained("more", added=["<user>", "<bot>"]))
    backend = tokenizers.Tokenizer.from_file("fewer.json")
    vocab, merges = backend.model.save(".")
    check(file, TokenizerConfig(vocab_file=vocab, merge_file=merges))
    byte_of = {spell_bytes(bytes([byte])): byte for byte in range(256)}
    ranks = {
        bytes(map(byte_of.get, piece)): rank for piece, rank in backend.get_vocab().items() if rank
    }
    encoding = tiktoken.Encoding(
        "same", pat_str=".", mergeable_ranks=ranks, special_tokens={END_OF_TEXT: 0}
    )
    monkeypatch.setitem(tiktoken.registry.ENCODINGS, "same", encoding)
    check(file, TokenizerConfig(tokenizer_type="TiktokenTokenizer", vocab_file="same"))
    with pytest.raises(UserError, match=r"made with HFTokenizer .*maker\.json.* to other\.json"):
        check(file, trained("other", TEXT.upper()))


def test_another_end_of_document_id_matters_only_to_a_run_that_looks_for_it():
    config = trained("tokenizer", added=["<end>"])
    file = made_with(config)
    Path("tokenizer_config.json").write_text('{"eos_token": "<end>"}')
    folder = TokenizerConfig(tokenizer_type="HFTokenizer", vocab_file=".")
    check(file, folder)
    with pytest.raises(UserError, match=r"ends its documents with the id 0.* looks for 280"):
        check(file, folder, needs_eod=True)


def test_a_file_without_a_record_is_searched_for_ids_past_the_vocabulary():
    config = trained("maker")
    prefix = made_with(config).prefix
    write_token_file(prefix, [[1, 279]], 280)  # which must take the old record away
    check(TokenFile(prefix), config)
    for document in ([1] * 100_000 + [280], np.tile([1, 280], SEARCHED_WHOLE)):
        write_token_file(prefix, [document], 280)
        with pytest.raises(UserError, match="holds the token id 280"):
            check(TokenFile(prefix), config)


def test_a_corrupt_or_strange_record_is_refused():
    config = trained("maker")
    file, other = made_with(config), made_with(config, "b", "the")
    record_path(other.prefix).replace(record_path(file.prefix))
    with pytest.raises(UserError, match="describes 1 documents and 2 tokens"):
        check(file, config)
    record_path(file.prefix).write_text("{")
    with pytest.raises(UserError, match=r"meta\.json is corrupt"):
        check(file, config)


def test_merging_keeps_the_record_and_refuses_mixed_or_corrupt_files():
    config = trained("maker")
    a, b = made_with(config, "a", "z"), made_with(config, "b")
    merge([a.prefix, b.prefix], "all")
    merged = TokenFile("all")
    check(merged, config)
    assert checksums.id_range(merged, read_record(merged)) == (0, b.tokens.max())
    other = made_with(trained("other", TEXT.upper()), "c", TEXT.upper())
    endless = made_with(config, "d", append_eod=False)
    with Path(f"{a.prefix}.bin").open("r+b") as content:
        content.write(b"\1")
    for prefix, message in [
        (other.prefix, "with one tokenizer$"),
        (endless.prefix, "the same --append-eod"),
        (a.prefix, "its checksum is not the one"),
        ("all", "is one of the inputs"),
    ]:
        with pytest.raises(UserError, match=message):
            merge([b.prefix, prefix], "all", overwrite=True)
    assert len(TokenFile("all")) == 2


def test_files_without_records_merge_into_the_wider_type():
    write_token_file("in/a", [[1, 2, 3], [], [65_000]], 65_001)
    write_token_file("in/b", [[70_000]], 70_001)
    write_token_file("expected", [[1, 2, 3], [], [65_000], [70_000]], 70_001)
    assert find_prefixes(["in/*"]) == find_prefixes(["in/a.bin,in/a.idx", "in/b"])
    merge(find_prefixes(["in"]), "all")
    for ending in (".bin", ".idx"):
        assert Path("all" + ending).read_bytes() == Path("expected" + ending).read_bytes()
    Path("in/b.idx").unlink()
    with pytest.raises(UserError, match=r"cannot read in/b\.idx"):
        merge(find_prefixes(["in"]), "all")


def test_verifying_finds_a_wrong_offset():
    write_token_file("a", [[1], [2], [3], [4]], 10)
    index = bytearray(Path("a.idx").read_bytes())
    struct.pack_into("<q", index, 34 + 4 * 4 + 8 * 3, 2)
    Path("a.idx").write_bytes(index)
    with pytest.raises(UserError, match="corrupt at document 3"):
        checksums.id_range(TokenFile("a"), None)
