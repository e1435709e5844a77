"""A template that only `preprocess-chat` was given reaches the checkpoint and the export."""

import json

import pytest
import tokenizers

from megatron.api import load
from megatron.checkpoint import open_checkpoint
from megatron.checkpoint.huggingface.export import ExportOptions, export
from megatron.commands.data import preprocess
from megatron.config import Settings
from megatron.data.files.token_file import TokenFile
from megatron.inference.loading import StoredModel
from megatron.preprocessing.merge import merge
from megatron.tokenizer import END_OF_TEXT
from tests.checkpoint.huggingface.helpers import random_model, train_each
from tests.checkpoint.huggingface.test_tokenizers import auto_tokenizer
from tests.checkpoint.huggingface.test_tuning import CLOSE, TEMPLATE, planned
from tests.support.harness import run_ranks

MESSAGES = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "OK"}]
# The data's tokenizer has no BOS, and another EOS than the model's.
OF_DATA = "{{ bos_token }}" + TEMPLATE.replace("<|close|>", "{{ eos_token }}")
OF_MODEL = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"


@pytest.fixture(scope="module")
def values(corpus, tmp_path_factory):
    root = tmp_path_factory.mktemp("template")
    random_model("llama", eos_token_id=0).save_pretrained(root / "base")
    backend = tokenizers.Tokenizer.from_file(corpus["vocab_file"])
    backend.add_special_tokens(["<|open|>", "<|close|>"])
    for name, eos, template in ("base", END_OF_TEXT, OF_MODEL), ("chat", "<|close|>", OF_DATA):
        (root / name).mkdir(exist_ok=True)
        backend.save(str(root / name / "tokenizer.json"))
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": eos}
        settings["chat_template"] = template
        (root / name / "tokenizer_config.json").write_text(json.dumps(settings))
    (root / "chats.jsonl").write_text(f"{json.dumps({'conversation': MESSAGES})}\n" * 64)
    flags = ["--input", root / "chats.jsonl", "--output-prefix", root / "p", "--workers", 1]
    preprocess.main_chat(list(map(str, [*flags, "--tokenizer-path", root / "chat"])))
    values = {"load": str(root / "base"), "finetune": True, "instruction_tuning": True}
    values |= {"train_data_paths": [str(root / "p_conversation_document")], "eval_iters": 0}
    values |= {"seq_length": 32, "train_batch_size": 4, "train_iters": 40, "lr": 0.03}
    return values | {"device": "cpu", "compile": False, "log_dir": str(root / "logs")}


def test_the_model_stops_and_exports_with_the_template_of_its_data(values, tmp_path):
    named = {"tokenizer_type": "HFTokenizer", "vocab_file": values["load"]}
    run = str(tmp_path / "run")
    run_ranks(1, train_each, [values | named | {"save": run}])
    model = load(run)
    assert model.chat("Hi", maximum_tokens=9) == "OK"
    again = StoredModel.find(Settings().updated(named | {"load": run}, "the test"))
    assert again.tokenizer.chat_settings == model.tokenizer.chat_settings

    folder = tmp_path / "export"
    export(open_checkpoint(run), folder, ExportOptions())
    theirs = auto_tokenizer(folder)
    trained_on = TokenFile(values["train_data_paths"][0])[0].tolist()
    assert theirs.apply_chat_template(MESSAGES, return_dict=False) == trained_on
    assert theirs.eos_token == END_OF_TEXT
    assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [0, CLOSE]


def test_a_merged_file_keeps_the_template(values, tmp_path):
    merge(values["train_data_paths"], merged := str(tmp_path / "merged"))
    run = planned(values | {"train_data_paths": [merged], "instruction_tuning": False})
    assert run.tokenizer.settings["chat_template"].endswith(OF_DATA)
