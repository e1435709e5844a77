import json
from pydoc_data.topics import topics

import pytest
import sentencepiece
import tiktoken
import tokenizers

from megatron.checkpoint import open_checkpoint
from megatron.checkpoint.huggingface.export import ExportOptions, export
from megatron.config import Settings, TokenizerConfig
from megatron.errors import UserError
from megatron.tokenizer import END_OF_TEXT, build_tokenizer
from tests.checkpoint.huggingface.helpers import random_model

TEXTS = [
    *(text[:2000] for text in list(topics.values())[:20]),
    " 1234567 it's  \n\n  x \n",
    "na\xefve \u0100\u65e5\u672c \U0001f600",
]
CL100K_PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+"
    r"| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)


def export_with(keys, source, output, **options):
    settings = Settings().updated(keys, "the test")
    return export(open_checkpoint(str(source)), output, ExportOptions(settings, **options))


def auto_tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def check_same_ids(keys, source, output, arrange=list):
    export_with(keys, source, output)
    ours, theirs = build_tokenizer(TokenizerConfig(**keys)), auto_tokenizer(output)
    assert theirs.eos_token_id == ours.eod
    for text in TEXTS:
        ids = ours.tokenize(text)
        assert set(theirs(text)) == {"input_ids", "attention_mask"}
        assert arrange(theirs(text).input_ids) == arrange(ids)
        if "\u2047" not in ours.detokenize(ids):  # SentencePiece's spelling of an unknown piece
            assert theirs.decode(ids) == ours.detokenize(ids)


def sentencepiece_keys(folder, **options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter("".join(TEXTS[:20]).splitlines()),
        model_prefix=str(folder / "m"),
        vocab_size=500,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return {"tokenizer_type": "SPMTokenizer", "vocab_file": str(folder / "m.model")}


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """A model with rows enough for all these tokenizers, and none of its own."""
    model, folder = random_model("llama"), tmp_path_factory.mktemp("roomy")
    model.resize_token_embeddings(512, mean_resizing=False)
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", ["pythia", "gpt2", "llama", "mistral", "qwen3"])
def test_a_tokenizer_json_keeps_its_ids_under_each_model_type(saved, corpus, tmp_path, name):
    keys = {"tokenizer_type": "HFTokenizer", "vocab_file": corpus["vocab_file"]}
    check_same_ids(keys, saved(name), tmp_path / "out")


def test_qwen2_with_another_tokenizer_is_warned_of(saved, tmp_path):
    assert "PreTrainedTokenizerFast" in export_with({}, saved("qwen2"), tmp_path / "out")


def test_vocabulary_and_merges(roomy, corpus, tmp_path):
    vocab, merges = tokenizers.Tokenizer.from_file(corpus["vocab_file"]).model.save(str(tmp_path))
    check_same_ids({"vocab_file": vocab, "merge_file": merges}, roomy, tmp_path / "out")


def test_bytes(roomy, tmp_path):
    check_same_ids({"tokenizer_type": "CharLevelTokenizer"}, roomy, tmp_path / "out")


def test_tiktoken(roomy, tmp_path, monkeypatch):
    pieces = [bytes([byte]) for byte in range(256)]
    pieces += [b"th", b"he", b"the", b" the", b"  ", b"\n\n", b" \n", b"\n ", b"34", b"12", b"123"]
    ranks = {piece: rank for rank, piece in enumerate(pieces)}
    encoding = tiktoken.Encoding(
        "tiny", pat_str=CL100K_PATTERN, mergeable_ranks=ranks, special_tokens={END_OF_TEXT: 300}
    )
    monkeypatch.setitem(tiktoken.registry.ENCODINGS, "tiny", encoding)
    keys = {"tokenizer_type": "TiktokenTokenizer", "vocab_file": "tiny"}
    check_same_ids(keys, roomy, tmp_path / "out")


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
@pytest.mark.parametrize(
    "options",
    [
        {"user_defined_symbols": [END_OF_TEXT, "tion"]},
        {  # Llama 2's
            "byte_fallback": True,
            "split_digits": True,
            "normalization_rule_name": "identity",
            "remove_extra_whitespaces": False,
            "allow_whitespace_only_pieces": True,
        },
    ],
)
def test_sentencepiece(roomy, tmp_path, model_type, options):
    keys = sentencepiece_keys(tmp_path, model_type=model_type, **options)
    # In a run such as "*****", the same unigram pieces in any order tie, and rounding decides.
    check_same_ids(keys, roomy, tmp_path / "out", sorted if model_type == "unigram" else list)


def test_a_tokenizer_whose_ids_would_change_is_refused(roomy, tmp_path):
    keys = sentencepiece_keys(tmp_path, treat_whitespace_as_suffix=True)
    with pytest.raises(UserError, match=r"same ids.*--no_save_tokenizer"):
        export_with(keys, roomy, tmp_path / "out")
    export_with(keys, roomy, tmp_path / "out", save_tokenizer=False)
    assert not list((tmp_path / "out").glob("tokenizer*"))


def test_special_tokens_chat_template_and_generation_config_are_kept(copied, tmp_path):
    folder, output = copied("llama"), tmp_path / "out"
    generation = {"eos_token_id": [0, 5], "do_sample": True, "temperature": 0.6}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    (folder / "special_tokens_map.json").write_text('{"unk_token": {"content": "~"}}')
    (folder / "chat_template.jinja").write_text("<{{ messages[0].content }}>")
    export_with({}, folder, output, pad_token_id=9)
    theirs = auto_tokenizer(output)
    assert theirs.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "<a>"
    assert (theirs.unk_token, theirs.pad_token_id) == ("~", 9)
    written = json.loads((output / "generation_config.json").read_text())
    assert written == generation | {"pad_token_id": 9}
    with pytest.raises(UserError, match="from 0 to 300"):
        export_with({}, folder, tmp_path / "other", pad_token_id=301)
