"""A base model tuned on a template with new tokens: its rows, its stop tokens and its export."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers
import torch

from megatron.api import load
from megatron.checkpoint import open_checkpoint
from megatron.checkpoint.huggingface.export import ExportOptions, export
from megatron.config import Settings, TokenizerConfig
from megatron.data import write_token_file
from megatron.diagnostics import assembly
from megatron.errors import UserError
from megatron.inference.adapter import LmEvalAdapter
from megatron.inference.language_model import Leader
from megatron.model.lora import VOCABULARY_MATRICES
from megatron.tokenizer import END_OF_TEXT, build_tokenizer
from megatron.training.run import plan_run
from tests.checkpoint.huggingface.helpers import (
    TOKENS,
    edit_json,
    logits_of,
    our_logits,
    our_model,
    random_model,
    relative_error,
    their_logits,
    their_model,
    train_each,
)
from tests.checkpoint.huggingface.test_tokenizers import auto_tokenizer
from tests.support.harness import column, read_metrics, run_ranks
from tests.support.probes import assemble, assert_same_step, layout, start
from tests.tokenizer.test_folders import CHANGES, changed_copy

OLD, OPEN, CLOSE = 301, 301, 302
TEMPLATE = (
    "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}<|close|>{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
)
PROMPT = "<|open|>user\nHi<|close|><|open|>assistant\n"
SAMPLING = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1}
LORA = {"lora_rank": 2}


def planned(values):
    return plan_run(Settings().updated(values, "the test"), 1)


@pytest.fixture(scope="module")
def tuning(corpus, tmp_path_factory):
    """The config that tunes a model with no spare row, by `MODELS` name, on one conversation."""
    root = tmp_path_factory.mktemp("tuning")
    for name in "llama", "qwen2":
        model = random_model(name, eos_token_id=0)
        model.resize_token_embeddings(OLD)
        model.generation_config.update(eos_token_id=[0, 7], **SAMPLING)
        model.save_pretrained(root / name)
        shutil.copy(corpus["vocab_file"], root / name)
    folder = root / "tokenizer"
    folder.mkdir()
    backend = tokenizers.Tokenizer.from_file(corpus["vocab_file"])
    backend.add_special_tokens(["<|open|>", "<|close|>"])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    write_token_file(str(root / "chat"), [backend.encode(f"{PROMPT}OK<|close|>").ids] * 64, 303)
    shared = {"tokenizer_type": "HFTokenizer", "vocab_file": str(folder), "finetune": True}
    shared |= {"train_data_paths": [str(root / "chat")], "seq_length": 32, "eval_iters": 0}
    shared |= {"train_batch_size": 4, "train_micro_batch_size_per_gpu": 2, "train_iters": 40}
    shared |= {"lr": 0.03, "log_interval": 1, "device": "cpu", "compile": False}
    return lambda name="llama": shared | {"load": str(root / name)}


@pytest.fixture(scope="module")
def runs(tuning, tmp_path_factory):
    """The configs of finished runs. Qwen2's embeddings are tied, and Llama's are not."""
    root = tmp_path_factory.mktemp("tuned")
    configs = {
        "full": tuning() | {"max_position_embeddings": 128, "extra_save_iters": [0]},
        "lora": tuning() | LORA | {"extra_save_iters": [38]},
        "tied": tuning("qwen2") | LORA,
    }
    branch = {"load": str(root / "lora"), "iteration": 38, "finetune": False}
    configs["resumed"] = configs["lora"] | branch
    for name, values in configs.items():
        values |= {"save": str(root / name), "log_dir": str(root / f"{name}-logs")}
    run_ranks(1, train_each, list(configs.values()))
    return configs


def test_new_rows_barely_move_the_predictions(runs):
    before = their_logits(runs["full"]["load"])
    after = our_logits(f"{runs['full']['save']}/global_step0")
    assert after.shape[-1] == 303
    assert relative_error(after[..., :OLD], before) < 1e-5
    assert after.softmax(-1)[..., OLD:].max() <= 1 / OLD


@pytest.mark.parametrize("name", ["full", "lora", "tied"])
def test_the_tuned_model_stops_at_the_end_of_its_turn(runs, tmp_path, name):
    from transformers import GenerationConfig

    model = load(runs[name]["save"])
    assert model.chat("Hi", maximum_tokens=9) == model.generate(PROMPT, maximum_tokens=9) == "OK"
    export(open_checkpoint(runs[name]["save"]), tmp_path, ExportOptions())
    generation = GenerationConfig.from_pretrained(tmp_path)
    assert generation.eos_token_id == [0, 7, CLOSE]
    assert {key: getattr(generation, key) for key in SAMPLING} == SAMPLING
    prompt = model.tokenizer.tokenize(PROMPT)
    [ids] = their_model(tmp_path).generate(
        torch.tensor([prompt]), max_new_tokens=9, do_sample=False, repetition_penalty=1.0
    )
    assert model.tokenizer.detokenize(ids[len(prompt) :].tolist()) == "OK<|close|>"
    assert load(tmp_path).generate(PROMPT, maximum_tokens=9) == "OK"
    length = json.loads((tmp_path / "tokenizer_config.json").read_text())["model_max_length"]
    assert length == (128 if name == "full" else 64)


@pytest.mark.parametrize("name", ["lora", "tied"])
def test_peft_loads_an_adapter_with_its_new_rows(runs, tmp_path, name):
    from peft import AutoPeftModelForCausalLM

    export(open_checkpoint(runs[name]["save"]), tmp_path, ExportOptions(lora="adapter"))
    tokens = TOKENS.clone()
    tokens[:, 3:5] = torch.tensor([OPEN, CLOSE])
    with torch.no_grad():
        theirs = AutoPeftModelForCausalLM.from_pretrained(tmp_path)(tokens).logits
    assert relative_error(theirs, logits_of(our_model(runs[name]["save"]), tokens)) < 1e-4


def test_a_lora_run_resumes_with_its_embeddings_trained(runs):
    whole, resumed = (read_metrics(runs[name]["log_dir"]) for name in ("lora", "resumed"))
    assert column(resumed, "loss")[-2:] == column(whole, "loss")[-2:]
    with pytest.raises(UserError, match="lora_train_embeddings is False, but True in"):
        planned(runs["lora"] | {"lora_train_embeddings": False})


def _first_steps(configs):
    results = []
    for values in configs:
        engine, [batch] = start(values)
        engine.accumulate(batch)
        shards, scale = engine.model.trained_shards, engine.gradient_scale
        gradients = assembly.held_blocks(shards, lambda s, scale=scale: s.values.grad / scale)
        result = engine.update()
        loss, norm = float(result.loss), float(result.grad_norm)
        results.append((gradients, loss, norm, engine.evaluate([batch])))
    return results


def first_steps(world_size, configs):
    return [
        (assemble([answer[0] for answer in answers]), *answers[0][1:])
        for answers in zip(*run_ranks(world_size, _first_steps, configs), strict=True)
    ]


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("qwen2", LORA),
        pytest.param("llama", LORA, marks=pytest.mark.slow),
        pytest.param("llama", {}, marks=pytest.mark.slow),
    ],
)
def test_every_layout_grows_alike(tuning, name, keys):
    values = tuning(name) | keys | {"lr": 1e-4}
    layouts = [layout(tensor=2, sequence=True), layout(pipe=2)]
    layouts += [layout(data=2, zero=zero) for zero in (1, 2, 3)]
    [expected] = first_steps(1, [values])
    assert VOCABULARY_MATRICES[0] in expected[0]
    for actual in first_steps(2, [values | each for each in layouts]):
        assert_same_step(actual, expected, 1e-4)


def test_rows_stay_aligned_and_only_new_tokens_unfreeze_them(tuning, corpus):
    assert planned(tuning() | {"make_vocab_size_divisible_by": 14}).vocab_size == 308
    same = tuning() | LORA | {"vocab_file": corpus["vocab_file"]}
    run = planned(same | {"train_data_paths": [corpus["data_path"]]})
    assert (run.vocab_size, run.config.lora.lora_train_embeddings) == (OLD, None)


def test_a_reserved_token_may_be_renamed_but_not_moved(runs, tmp_path):
    values = runs["full"] | LORA | {"load": runs["full"]["save"], "save": None}
    text = (Path(values["vocab_file"]) / "tokenizer.json").read_text()
    values["vocab_file"] = str(tmp_path / "other.json")
    (tmp_path / "other.json").write_text(text.replace("<|open|>", "<|tool|>"))
    assert planned(values).config.lora.lora_train_embeddings
    moved = text.replace("<|close|>", "<|tool|>").replace("<|open|>", "<|close|>")
    (tmp_path / "other.json").write_text(moved)
    with pytest.raises(UserError, match=r"id 301 is '<\|close\|>', but '<\|open\|>' there"):
        planned(values)


@pytest.mark.parametrize("rule", CHANGES)
def test_a_resume_compares_the_tokenizer_whole(runs, tmp_path, rule):
    file = f"{runs['full']['vocab_file']}/tokenizer.json"
    assert planned(runs["full"] | {"vocab_file": file}).start.counters.step == 40
    with pytest.raises(UserError, match=f"is not the one in .*differ in their {rule}. Remove"):
        planned(runs["full"] | changed_copy(file, tmp_path / "other.json", rule))


def test_naming_the_file_keeps_the_eos_and_adds_the_end_of_document(runs, tmp_path):
    folder = shutil.copytree(runs["full"]["vocab_file"], tmp_path / "tokenizer")
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|open|>"}')
    keys = {"tokenizer_type": "HFTokenizer", "vocab_file": str(folder / "tokenizer.json")}
    saved = build_tokenizer(TokenizerConfig(**keys)).save(tmp_path / "saved")
    assert build_tokenizer(saved.inside(tmp_path / "saved")).end_ids == [OPEN, 0]
    options = ExportOptions(Settings().updated(keys, "the test"))
    export(open_checkpoint(runs["full"]["save"]), tmp_path / "out", options)
    assert auto_tokenizer(tmp_path / "out").eos_token == "<|open|>"
    assert their_model(tmp_path / "out").generation_config.eos_token_id == [0, 7, OPEN, CLOSE]


def test_a_bare_file_keeps_the_template_and_the_eos_of_the_model(runs, tmp_path):
    export(open_checkpoint(runs["full"]["save"]), tmp_path / "model", ExportOptions())
    edit_json(tmp_path / "model/tokenizer_config.json", eos_token="<|close|>")
    bare = shutil.copy(tmp_path / "model/tokenizer.json", tmp_path / "bare.json")
    run = planned(
        runs["full"] | {"load": str(tmp_path / "model"), "vocab_file": str(bare), "save": None}
    )
    assert (run.tokenizer.settings["chat_template"], run.tokenizer.end_ids) == (
        TEMPLATE,
        [CLOSE, 0],
    )


def test_an_older_model_has_its_settings_in_config_json(copied):
    folder = copied("llama")
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", eos_token_id=[4, 5], temperature=0.5)
    expected = {"bos_token_id": 1, "eos_token_id": [4, 5], "temperature": 0.5}
    assert open_checkpoint(str(folder)).generation == expected


def test_prompts_get_the_beginning_token_and_no_end_token(copied):
    folder = copied("llama")
    plain = load(folder)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        f"! $A {END_OF_TEXT}", special_tokens=[("!", 1), (END_OF_TEXT, 0)]
    )
    backend.save(str(folder / "tokenizer.json"))
    framed = load(folder)
    for text in "", "the":
        assert framed.generate(text, maximum_tokens=4) == plain.generate(
            f"!{text}", maximum_tokens=4
        )
    assert framed.score(" cat", prompt="the") == plain.score(" cat", prompt="!the")
    ours, expected = (LmEvalAdapter(Leader(model._model)) for model in (framed, plain))
    assert ours._encode_pair("the", " cat") == expected._encode_pair("!the", " cat")
    assert ours.prefix_token_id == 1
