"""The conformance suite passes correct plugins, and each check fails on the bug that it is for."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from megatron.config import Settings
from megatron.diagnostics.conformance import ConformanceError, check_conformance, ranks
from megatron.diagnostics.conformance.suite import run_suite
from megatron.errors import UserError
from tests.support.harness import ROOT, run_script, write_config

MODEL = {"num_layers": 2, "hidden_size": 16, "num_attention_heads": 2}
MODEL |= {"max_position_embeddings": 16, "pos_emb": "rotary"}
BUGGY = MODEL | {"plugins": [str(Path(__file__).with_name("buggy_plugins.py"))]}
HUGE = {"num_layers": 96, "hidden_size": 12288, "num_attention_heads": 96, "precision": "bf16"}
HUGE |= {"max_position_embeddings": 8192, "model_parallel_size": 8, "pipe_parallel_size": 8}
HUGE |= {"vocab_file": "missing/vocab.json", "train_micro_batch_size_per_gpu": 4}
EXAMPLES = {
    "conv_mixer": {"mixer": ["conv", "attention"]},
    "focal_loss": {"task": "focal"},
    "weight_average": {"callbacks": ["weight_average"]},
    "addition_source": {"data_source": "addition"},
}


def _results(values, only, built_ins, seconds):
    with mock.patch.object(ranks, "TIMEOUT_SECONDS", seconds):
        try:
            return run_suite(Settings().updated(values, "the test"), built_ins, only)
        except ConformanceError as error:
            return error.results


@pytest.fixture(scope="module")
def suite():
    """Runs the suite in a process that has imported PyTorch, but not computed with it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:

        def run(values, *only, built_ins=False, seconds=ranks.TIMEOUT_SECONDS):
            return pool.submit(_results, values, only, built_ins, seconds).result()

        yield run


def selecting(name, bug=""):
    spec = {"type": name, "bug": bug}
    key = {"shift": "mixer", "counting": "feed_forward", "scaled": "task", "momentum": "optimizer"}
    key |= {"counter": "data_source", "tally": "callbacks"}
    return BUGGY | {key[name]: [spec] if name == "tally" else spec}


def named(results, status):
    return [result.name for result in results if result.status == status]


BUGS = [
    ("shift", "no all-reduce", "gradients with tensor", r"block1\.attention\.gain.*partial=True"),
    ("shift", "", "gradients with context", r"the first parameter that differs is \S+"),
    ("shift", "looks ahead", "causality", "block 0, with the mixer shift.*on later tokens"),
    ("shift", "crosses rows", "causality", "depends on the other rows"),
    ("shift", "crosses documents", "packed documents", "the document at position 1 "),
    ("shift", "stale cache", "cached decoding", r"cached token 2 after .* \[12, 12, 12\]"),
    ("shift", "caches padding", "cached decoding", r"\[12, 1, 6\].*context\.lengths"),
    ("shift", "dear", "cost", "3,072 FLOPs a token are stated, and 1,024 counted"),
    ("shift", "cheap", "cost", "512 FLOPs a token are stated, and 1,024 counted"),
    ("shift", "fp32", "bf16", r"buggy_plugins\.py:\d+: RuntimeError: .*dtype"),
    ("shift", "raises", "causality", r"buggy_plugins\.py:\d+: RuntimeError: shape"),
    ("shift", "crashes", "causality", "rank 0 died with status 7"),
    ("counting", "unsaved", "exact resume", r"the attribute block0\.mlp\.updates"),
    ("scaled", "loss of the micro-batch", "accumulation", "its gradient is off"),
    ("scaled", "metric of the micro-batch", "accumulation", "the metric confidence is"),
    ("momentum", "unsaved", "exact resume", "the logged .* of step 4"),
    ("momentum", "normalizes a shard", "gradients with ZeRO 1", r"the update of \S+ is off"),
    ("counter", "impure", "exact resume", "different samples for the same request"),
    ("tally", "unsaved", "exact resume", r"the attribute tally\.tokens"),
    ("tally", "one rank's", "resume onto ZeRO", r"tally\.tokens.*depends on the layout"),
]


@pytest.mark.parametrize(
    ("name", "bug", "check", "cause"), BUGS, ids=[" ".join(b[:3]) for b in BUGS]
)
def test_a_bug_fails_its_check_with_the_cause(suite, name, bug, check, cause):
    result = suite(selecting(name, bug), check)[0]
    assert result.status == "FAILED"
    assert re.search(cause, result.detail), result.detail


@pytest.mark.slow
@pytest.mark.parametrize("name", ["shift", "counting", "scaled", "momentum", "counter", "tally"])
def test_without_its_bug_a_plugin_fails_only_a_false_claim(suite, name):
    results = suite(selecting(name))
    context = [
        "gradients with context parallelism",
        "gradients with context parallelism with documents",
    ]
    assert named(results, "FAILED") == (context if name == "shift" else []), results
    assert "exact resume" in named(results, "ok")


@pytest.mark.slow
def test_a_hang_ends_with_the_plugins_line(suite):
    [result] = suite(selecting("shift", "hangs"), "causality", seconds=8)
    assert re.match(r"no result after 8 s at .*buggy_plugins\.py:\d+", result.detail)


def test_an_optimizer_that_needs_whole_weights_is_not_failed_for_it(suite):
    results = suite(BUGGY | {"optimizer": "normalized"}, "accumulation", "with ZeRO 1")
    assert [result.status for result in results] == ["ok", "not checked"]
    assert "does not update each weight on its own" in results[1].detail


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"moe_num_experts": 16, "moe_top_k": 4, "moe_router_type": "topk", "optimizer": "muon"},
        {"task": "classification", "gpt_j_residual": True, "sliding_window_width": 4},
    ],
    ids=["experts and Muon", "classification"],
)
def test_built_in_components_conform(suite, keys):
    results = suite(MODEL | keys, built_ins=True)
    assert named(results, "FAILED") == [], results
    assert {"cached decoding", "gradients with sequence parallelism"} <= {*named(results, "ok")}


def test_the_command_passes_the_examples_in_a_config_too_large_for_any_laptop(tmp_path):
    values = HUGE | {"plugins": [str(ROOT / f"examples/{name}.py") for name in EXAMPLES]}
    for keys in EXAMPLES.values():
        values |= keys
    result = run_script(
        "deepy.py", "verify", write_config(tmp_path / "a.yml", values), cwd=tmp_path
    )
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    assert "\nall 17 checks passed\n" in result.stdout
    assert "context parallelism: the mixer conv does not support it\n" in result.stdout
    assert re.search(r"^not checked +torch\.compile, .*fp8", result.stdout, re.MULTILINE)
    assert [path.name for path in tmp_path.iterdir()] == ["a.yml"]


@pytest.mark.slow
def test_the_command_fails_a_bug_unless_the_suite_is_left_out(tmp_path):
    keys = {"train_batch_size": 2, "tokenizer_type": "CharLevelTokenizer", "compile": False}
    config = write_config(tmp_path / "a.yml", selecting("counter", "impure") | keys)
    result = run_script("deepy.py", "verify", config)
    assert result.returncode == 2
    assert re.fullmatch(r"error: 4 of 4 checks failed\. The first is exact .*\n", result.stderr)
    config = write_config(tmp_path / "a.yml", selecting("tally", "unsaved") | keys)
    result = run_script("deepy.py", "verify", config, "--no-conformance", "--steps", 1)
    assert (result.returncode, "exact resume" in result.stdout) == (0, False), result.stderr
    assert result.stdout.endswith("the layout matches one process\n")


@pytest.mark.slow
def test_the_python_interface(tmp_path):
    config = write_config(tmp_path / "a.yml", selecting("shift"))
    assert named(check_conformance(config, only=["causality"]), "ok") == ["causality"]
    with pytest.raises(ConformanceError, match="1 of 1 checks failed") as raised:
        check_conformance(config, only=["cost"], mixer={"type": "shift", "bug": "dear"})
    assert named(raised.value.results, "FAILED") == ["cost of the mixer shift"]
    with pytest.raises(UserError, match="selects no plugin's component"):
        check_conformance(**BUGGY)
