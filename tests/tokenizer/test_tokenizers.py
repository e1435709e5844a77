import json
import shutil
from pathlib import Path

import pytest
import sentencepiece
import tiktoken
import tokenizers
from huggingface_hub import hf_hub_download

from megatron.config.data import TokenizerConfig
from megatron.errors import UserError
from megatron.tokenizer import END_OF_TEXT, build_tokenizer, train_byte_level_bpe

GPT2 = "openai-community/gpt2"
TEXTS = ["Hello, world! It's 2024.", "  two\n\nlines\t ", "na\xefve \u65e5\u672c \U0001f600"]
CORPUS = [f"the {n} quick brown foxes jump over {n * n} lazy dogs" for n in range(200)]


def build(tokenizer_type, vocab_file=None, merge_file=None):
    files = {"vocab_file": vocab_file, "merge_file": merge_file}
    names = {key: str(file) for key, file in files.items() if file}
    return build_tokenizer(TokenizerConfig(tokenizer_type=tokenizer_type, **names))


def train_sentencepiece(prefix, **options):
    options |= {"model_prefix": str(prefix), "model_type": "bpe", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(CORPUS), **options)


def check_saved_copy(tokenizer, tmp_path):
    """A checkpoint that was moved still has the same tokenizer."""
    (tmp_path / "saved").mkdir()
    stored = tokenizer.save(tmp_path / "saved").model_dump_json()
    folder = (tmp_path / "saved").rename(tmp_path / "moved")
    copy = build_tokenizer(TokenizerConfig.model_validate_json(stored).inside(folder))
    assert (copy.vocab_size, copy.eod) == (tokenizer.vocab_size, tokenizer.eod)
    texts = [*TEXTS, f"a{END_OF_TEXT}b"]
    assert copy.tokenize_batch(texts) == [tokenizer.tokenize(text) for text in texts]


@pytest.fixture(scope="module")
def gpt2_ids():
    from transformers import GPT2Tokenizer

    return GPT2Tokenizer.from_pretrained(GPT2)(TEXTS)["input_ids"]


@pytest.mark.parametrize("form", ["files", "hub name", "default", "old folder"])
def test_gpt2_gives_the_ids_of_transformers(gpt2_ids, tmp_path, form):
    files = [hf_hub_download(GPT2, name) for name in ("vocab.json", "merges.txt")]
    for file in files:
        shutil.copy(file, tmp_path)
    arguments, vocab_size = {
        "files": (["GPT2BPETokenizer", *files], 50257),
        "hub name": (["HFTokenizer", GPT2], 50257),
        "default": (["HFGPT2Tokenizer"], 50258),
        "old folder": (["HFGPT2Tokenizer", tmp_path], 50258),
    }[form]
    tokenizer = build(*arguments)
    assert tokenizer.tokenize_batch(TEXTS) == gpt2_ids
    assert [tokenizer.detokenize(ids) for ids in gpt2_ids] == TEXTS
    assert (tokenizer.vocab_size, tokenizer.eod) == (vocab_size, 50256)
    assert (tokenizer.tokenize(END_OF_TEXT) == [50256]) == (form != "files")
    check_saved_copy(tokenizer, tmp_path)


def word_tokenizer(folder, *special):
    vocabulary = {token: i for i, token in enumerate(["a", "<unk>", *special])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"


@pytest.mark.parametrize("eos_token", ["<|im_end|>", {"content": "<|im_end|>"}])
def test_a_folder_ends_documents_with_its_eos_and_a_file_as_gpt_neox_does(tmp_path, eos_token):
    file = word_tokenizer(tmp_path, END_OF_TEXT, "<|im_end|>")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": eos_token}))
    for name, eod in [(file, 2), (tmp_path, 3)]:
        tokenizer = build("HFTokenizer", name)
        assert tokenizer.eod == eod
        (tmp_path / str(eod)).mkdir()
        check_saved_copy(tokenizer, tmp_path / str(eod))


def test_a_llama_vocabulary_falls_back_to_its_eos(tmp_path):
    assert build("HFTokenizer", word_tokenizer(tmp_path, "<s>", "</s>")).eod == 3


def test_no_eod_is_an_error_only_when_it_is_needed(tmp_path):
    tokenizer = build("HFTokenizer", word_tokenizer(tmp_path))
    copy = build_tokenizer(tokenizer.save(tmp_path / "saved").inside(tmp_path / "saved"))
    assert copy.tokenize("a") == [0]
    with pytest.raises(UserError, match="has no end-of-document token"):
        _ = copy.eod


def test_the_post_processor_applies_but_truncation_and_padding_do_not(tmp_path):
    backend = train_byte_level_bpe(CORPUS, 300)
    expected = [[0, *backend.encode(text).ids] for text in TEXTS]
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{END_OF_TEXT} $A", special_tokens=[(END_OF_TEXT, 0)]
    )
    backend.enable_truncation(4)
    backend.enable_padding(length=64)
    backend.save(str(tmp_path / "t.json"))
    assert build("HFTokenizer", tmp_path / "t.json").tokenize_batch(TEXTS) == expected


@pytest.mark.parametrize(("symbols", "eod"), [([], "</s>"), ([END_OF_TEXT], END_OF_TEXT)])
def test_sentencepiece(tmp_path, symbols, eod):
    train_sentencepiece(tmp_path / "m", vocab_size=100, user_defined_symbols=symbols)
    model = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "m.model"))
    tokenizer = build("SPMTokenizer", tmp_path / "m.model")
    assert tokenizer.tokenize(CORPUS[7]) == model.encode(CORPUS[7], add_bos=False)
    assert tokenizer.detokenize(tokenizer.tokenize(CORPUS[7])) == CORPUS[7]
    assert (tokenizer.vocab_size, model.id_to_piece(tokenizer.eod)) == (100, eod)
    check_saved_copy(tokenizer, tmp_path)


def test_tiktoken(tmp_path, monkeypatch):
    ranks = {bytes([byte]): byte for byte in range(256)} | {b"ll": 256}
    encoding = tiktoken.Encoding(
        "tiny", pat_str=r"\S+|\s+", mergeable_ranks=ranks, special_tokens={END_OF_TEXT: 257}
    )
    with monkeypatch.context() as patch:
        patch.setitem(tiktoken.registry.ENCODINGS, "tiny", encoding)
        tokenizer = build("TiktokenTokenizer", "tiny")
    assert tokenizer.tokenize(f"all{END_OF_TEXT}") == [97, 256, 257]
    assert (tokenizer.vocab_size, tokenizer.eod) == (258, 257)
    assert tokenizer.detokenize(tokenizer.tokenize(TEXTS[2])) == TEXTS[2]
    check_saved_copy(tokenizer, tmp_path)


def test_characters_keep_newlines_and_multi_byte_text(tmp_path):
    tokenizer = build("CharLevelTokenizer")
    assert tokenizer.tokenize("\xe9\n") == [0xC3, 0xA9, 10]
    assert tokenizer.detokenize([0xC3, 0xA9, 10, 400]) == "\xe9\n\ufffd"
    assert (tokenizer.vocab_size, tokenizer.eod) == (512, 0)
    check_saved_copy(tokenizer, tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["HFTokenizer"], "vocab_file is not set"),
        (["HFTokenizer", "missing.json"], "vocab_file: there is no file missing.json"),
        (["HFTokenizer", "/missing/folder"], "cannot load /missing/folder as a Hugging Face"),
        (["HFTokenizer", "."], "holds neither tokenizer.json"),
        (["HFTokenizer", "junk"], "cannot load junk as a Hugging Face tokenizer.json"),
        (["GPT2BPETokenizer", "junk"], "merge_file is not set"),
        (["GPT2BPETokenizer", "junk", "junk"], "cannot load junk with junk"),
        (["SPMTokenizer", "junk"], "cannot load junk as a SentencePiece model"),
        (["TiktokenTokenizer"], "vocab_file is not set"),
        (["TiktokenTokenizer", "junk"], "cannot load junk as a tiktoken encoding"),
    ],
)
def test_a_bad_tokenizer_setting_is_named(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    Path("junk").write_text("junk")
    with pytest.raises(UserError, match=message):
        build(*arguments)


def test_a_vocabulary_too_small_for_the_bytes_is_refused():
    with pytest.raises(UserError, match="at least 257"):
        train_byte_level_bpe(CORPUS, 256)
