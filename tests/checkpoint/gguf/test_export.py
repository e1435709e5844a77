"""Trained runs in llama.cpp against deepy's own generation, and the output file's rules."""

import json

import pytest
import tokenizers
import torch
from gguf import GGUFReader

from megatron.api import load
from megatron.commands.data import preprocess
from megatron.commands.init.recipe import block_keys, optimizer
from megatron.inference.decoding import Prompt, Sampling, continue_prompts
from tests.checkpoint.gguf.helpers import exported, refused, saved_model
from tests.checkpoint.huggingface.helpers import random_model, train_each
from tests.support.harness import run_ranks
from tests.support.llama_server import needs_llama_cpp, serving

PROMPTS = ["The class definition", "   def f(x):\n", "If 2 + 40 is na\xefve, then"]
# llama.cpp guesses stop tokens from their usual names, and this is none of them.
TEMPLATE = (
    "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}<|close|>{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
)
ANSWERS = {"Hi": "OK", "Who?": "Me."}


@pytest.fixture(scope="module")
def runs(corpus, tmp_path_factory):
    """A run of `deepy init`'s recipe with its padded vocabulary, and a LoRA run on chats."""
    root = tmp_path_factory.mktemp("runs")
    common = {"device": "cpu", "compile": False, "eval_iters": 0, "train_batch_size": 4}
    # Twice muP's base width, so that its multipliers are not 1.
    recipe = corpus | block_keys(128, 64) | optimizer(30).keys | {"num_layers": 2}
    recipe |= {"train_iters": 30, "checkpoint_factor": 15}

    backend = tokenizers.Tokenizer.from_file(corpus["vocab_file"])
    backend.add_special_tokens(["<|open|>", "<|close|>"])
    (folder := root / "tokenizer").mkdir()
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    chats = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question, answer in ANSWERS.items()
    ]
    lines = [json.dumps({"conversation": chat}) + "\n" for chat in chats]
    (root / "chats.jsonl").write_text("".join(lines * 32))
    flags = ["--input", root / "chats.jsonl", "--output-prefix", root / "chats", "--workers", 1]
    preprocess.main_chat(list(map(str, [*flags, "--tokenizer-path", folder])))
    lora = {"load": str(root / "recipe"), "finetune": True, "instruction_tuning": True}
    lora |= {"tokenizer_type": "HFTokenizer", "vocab_file": str(folder), "lora_rank": 4}
    lora |= {"train_data_paths": [str(root / "chats_conversation_document")]}
    lora |= {"train_iters": 50, "lr": 0.02}

    configs = [
        common | keys | {"save": str(root / name), "log_dir": str(root / f"{name}-logs")}
        for name, keys in {"recipe": recipe, "lora": lora}.items()
    ]
    run_ranks(1, train_each, configs)
    return root


def check_same_greedy_tokens(server, source, count=24):
    model = load(source)._model
    prompts = [Prompt(model.tokenizer.tokenize_prompt(text), count) for text in PROMPTS]
    for text, ours in zip(PROMPTS, continue_prompts(model, prompts, Sampling()), strict=True):
        theirs = server.complete(text, count)
        assert (theirs["stop_type"] == "eos") == ours.stopped
        assert theirs["tokens"][: -1 if ours.stopped else None] == ours.tokens


@needs_llama_cpp
def test_a_pretrained_run_gives_the_same_greedy_tokens(runs, tmp_path):
    with serving(exported(runs / "recipe", tmp_path / "model.gguf")) as server:
        check_same_greedy_tokens(server, runs / "recipe")
        assert server.ask("v1/models")["data"][0]["meta"]["n_vocab"] == 301
        # A wrong multiplier on the logits would leave the greedy tokens as they are.
        [step] = server.complete(PROMPTS[0], 1, n_probs=1)["completion_probabilities"]
    ours = load(runs / "recipe")._model
    prompt = Prompt(ours.tokenizer.tokenize_prompt(PROMPTS[0]), 1)
    [result] = continue_prompts(ours, [prompt], Sampling(), keep_logits=True)
    best = torch.tensor(result.logits[0]).log_softmax(0).max().item()
    assert step["logprob"] == pytest.approx(best, abs=1e-4)


@needs_llama_cpp
def test_a_merged_lora_run_answers_and_stops_as_it_was_taught(runs, tmp_path):
    with serving(exported(runs / "lora", tmp_path / "model.gguf")) as server:
        check_same_greedy_tokens(server, runs / "lora")
        for question, answer in ANSWERS.items():
            choice = server.chat([{"role": "user", "content": question}], 16)
            assert (choice["message"]["content"], choice["finish_reason"]) == (answer, "stop")


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(
    "name",
    ["EleutherAI/pythia-14m", "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"],
)
def test_a_published_model_gives_the_same_greedy_tokens(tmp_path, name):
    with serving(exported(name, tmp_path / "model.gguf", "--precision", "fp32")) as server:
        check_same_greedy_tokens(server, name)
        if "Instruct" in name:
            question = [{"role": "user", "content": "What is the capital of France?"}]
            choice, ours = server.chat(question, 40), load(name).chat(question, maximum_tokens=40)
            assert (choice["message"]["content"], choice["finish_reason"]) == (ours, "stop")


def test_every_step_gets_a_file_of_its_own(runs, tmp_path):
    exported(runs / "recipe", tmp_path / "m.GGUF", "--step", "all")
    first, last = (GGUFReader(tmp_path / f"m-global_step{step}.GGUF") for step in (15, 30))
    assert (first.tensors[0].data != last.tensors[0].data).any()


def test_other_work_is_replaced_only_with_overwrite(runs, tmp_path):
    file = exported(runs / "recipe", tmp_path / "model.gguf")
    content = file.read_bytes()
    assert exported(runs / "recipe", file).read_bytes() == content
    with refused("--overwrite"):
        exported(runs / "recipe", file, "--step", 15)
    assert file.read_bytes() == content
    assert exported(runs / "recipe", file, "--step", 15, "--overwrite").read_bytes() != content


def test_weights_that_overflow_leave_no_file(corpus, tmp_path):
    model = saved_model(tmp_path / "model", corpus, "gpt2")
    model.transformer.h[1].mlp.c_fc.weight.data[0, 0] = 1e6
    model.save_pretrained(tmp_path / "model")
    with refused("not finite"):
        exported(tmp_path / "model", tmp_path / "model.gguf", "--precision", "fp16")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize("flags", [["--lora", "adapter"], ["--no_save_tokenizer"]])
def test_a_part_of_a_model_is_refused(runs, tmp_path, flags):
    with refused(f"Leave {' '.join(flags)} out"):
        exported(runs / "lora", tmp_path / "model.gguf", *flags)


def test_a_classifier_is_refused(corpus, tmp_path):
    random_model("llama", "AutoModelForSequenceClassification").save_pretrained(tmp_path)
    tokenizers.Tokenizer.from_file(corpus["vocab_file"]).save(str(tmp_path / "tokenizer.json"))
    with refused("has the task classification"):
        exported(tmp_path, tmp_path / "model.gguf")
