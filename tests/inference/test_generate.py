import io
import os
import sys
import time
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from megatron.errors import UserError
from megatron.inference import language_model
from megatron.inference.generation import (
    ask_for_prompts,
    generate,
    generate_samples,
    prepare_generation,
    read_prompts,
)
from megatron.inference.loading import StoredModel
from megatron.inference.scoring import score_continuations
from megatron.mpu import Axis
from megatron.storage.outputs import OutputFile
from tests.inference.helpers import phrase, read_samples, settings, without_timing
from tests.support import harness

TEXTS = [phrase(10 * index, length) for index, length in enumerate([1, 5, 2, 40, 3, 1])]


def _samples_and_scores(values):
    model = StoredModel.find(settings(values)).load()
    batch_rows = []
    model.model.module.register_forward_pre_hook(lambda _, x: batch_rows.append(len(x[0])))
    samples = without_timing(generate_samples(model, TEXTS))
    first_batch = batch_rows[0]
    pairs = [([7], [token]) for token in range(305)] + [([3, 4], [300, 5, 200]), ([9], [1, 2])]
    return samples, score_continuations(model, pairs), first_batch


@pytest.fixture(scope="module")
def sampled(trained):
    values = trained | {"temperature": 1.0, "top_p": 0.95, "return_logits": True}
    return values, *harness.run_ranks(1, _samples_and_scores, values)[0]


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (4, {"model_parallel_size": 2, "pipe_parallel_size": 2, "sequence_parallel": True}),
        (2, {"inference_batch_size": 2}),
        pytest.param(4, {"model_parallel_size": 4, "recompute": True}, marks=pytest.mark.slow),
        pytest.param(
            8, {"model_parallel_size": 2, "pipe_parallel_size": 2}, marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_every_layout_gives_the_same_text_and_scores(sampled, ranks, layout):
    values, samples, scores, _ = sampled
    assert sum(score.is_greedy for score in scores[:305]) == 1
    for ours, our_scores, _ in harness.run_ranks(ranks, _samples_and_scores, values | layout):
        for one, other in zip(ours, samples, strict=True):
            assert one | {"logits": None} == other | {"logits": None}
            logits = torch.tensor(one["logits"]), torch.tensor(other["logits"])
            torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(our_scores, scores, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_data_ranks_share_out_the_prompts(sampled):
    values, *_, whole_batch = sampled
    shares = [result[-1] for result in harness.run_ranks(2, _samples_and_scores, values)]
    assert (whole_batch, shares) == (5, [3, 2])


def test_generate_py_takes_the_model_from_the_checkpoint(sampled, tmp_path):
    values, samples, *_ = sampled
    (tmp_path / "prompts.txt").write_text("\n".join(TEXTS))
    result = harness.run_script(
        "deepy.py",
        *("generate.py", "-i", "prompts.txt", "-o", "new/out.jsonl"),
        *("--set", f"load={values['save']}", "temperature=1", "top_p=0.95", "device=cpu"),
        cwd=tmp_path,
    )
    assert result.returncode == 0, result.stderr
    written = without_timing(read_samples(tmp_path / "new/out.jsonl"))
    assert written == [{k: v for k, v in sample.items() if k != "logits"} for sample in samples]
    assert TEXTS[0] + samples[0]["text"] in result.stdout


def test_unconditional_samples_differ(trained, tmp_path):
    output = tmp_path / "samples.txt"
    values = trained | {"num_samples": 3, "temperature": 1, "sample_output_file": str(output)}
    harness.run_ranks(1, generate, settings(values))
    samples = read_samples(output)
    assert [sample["context"] for sample in samples] == [""] * 3
    assert len({sample["text"] for sample in samples}) == 3


@pytest.mark.slow
def test_interactive_generation_ends_with_the_input(sampled, tmp_path):
    values, samples, *_ = sampled
    layout = {"text_gen_type": "interactive", "model_parallel_size": 2}
    config = harness.write_config(tmp_path / "a.yml", values | layout)
    typed = f"{TEXTS[0]}\n\n{TEXTS[1]}"
    result = harness.run_script("deepy.py", "generate.py", config, input=typed, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Generated Text: ") == 2
    for sample in samples[:2]:
        assert f"Context prompt >>> Generated Text: {sample['text']}\n" in result.stdout


def _wait_for_a_slow_user(values):
    model = StoredModel.find(settings(values)).load()
    group = dist.new_group(backend="gloo")
    model.mesh = replace(model.mesh, host=Axis.of(group))
    dist.barrier(group)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2), group)
    language_model.HEARTBEAT_SECONDS = 0.1
    return language_model.lead(model, lambda _: time.sleep(4) or "typed")


@pytest.mark.slow
def test_a_slow_user_times_no_collective_out(trained):
    assert harness.run_ranks(2, _wait_for_a_slow_user, trained) == ["typed", None]


def test_iteration_picks_the_step(trained):
    values = trained | {"load": trained["save"]}
    assert StoredModel.find(settings(values)).checkpoint.location.endswith("step300")
    first = StoredModel.find(settings(values | {"iteration": 0}))
    assert first.checkpoint.location.endswith("step0")


@pytest.mark.parametrize(
    ("content", "prompt_end"),
    [
        (b"one\n two \nthr\xc3\xa9e", "\n"),
        (b"\xef\xbb\xbfone\r\n\r\ntwo\r\n  \r\nthr\xc3\xa9e\r\n", "\n"),
        (b"one\r\n--\r\ntwo\r\n--\r\nthr\xc3\xa9e", "\n--\n"),
    ],
)
def test_prompts_come_out_clean(tmp_path, monkeypatch, content, prompt_end):
    (tmp_path / "prompts").write_bytes(content)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert read_prompts(str(tmp_path / "prompts"), prompt_end) == ["one", "two", "thrée"]
    assert list(ask_for_prompts(prompt_end)) == ["one", "two", "thrée"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"save": None}, "load is not set"),
        ({"save": "empty"}, "no checkpoint in empty"),
        ({"save": "empty", "load": "empty"}, "no checkpoint in empty"),
        ({"load": "missing"}, "no checkpoint at missing"),
        ({"num_layers": 3}, "num_layers is 3, but 2"),
        ({"text_gen_type": "input-file"}, "needs sample_input_file"),
        ({"sample_input_file": "missing.txt"}, "cannot read missing.txt"),
        ({"sample_input_file": "blank.txt"}, "blank.txt holds no prompt"),
        ({"sample_input_file": "latin.txt"}, "byte 3 of latin.txt is not UTF-8"),
        ({"sample_input_file": "a.txt", "sample_output_file": "./a.txt"}, "is part of the input"),
        ({"sample_output_file": "empty"}, "is a folder"),
        ({"sample_output_file": "pipe"}, "is a device or a pipe"),
        ({"sample_output_file": "a.txt/out"}, "cannot write a.txt/out"),
    ],
    ids=str,
)
def test_bad_input_is_found_before_the_launch(trained, tmp_path, monkeypatch, values, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    os.mkfifo("pipe")
    for name, content in {"a.txt": b"a", "blank.txt": b" \n\n", "latin.txt": b"caf\xe9"}.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        prepare_generation(settings(trained | values))


def test_a_failed_write_spares_the_earlier_file(tmp_path):
    def lines():
        yield "new"
        raise OSError(28, "No space left on device")

    output = tmp_path / "samples.txt"
    output.write_text("old")
    with pytest.raises(UserError, match="No space left"):
        OutputFile(output, "sample_output_file", overwrite=True).write(lines())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
