"""Each architecture in llama.cpp against `transformers`, at drawn sizes."""

import pytest
import torch

from megatron.checkpoint.gguf.architectures import ARCHITECTURES
from tests.checkpoint.gguf.helpers import exported, refused, saved_model
from tests.support.llama_server import needs_llama_cpp, serving

TOKENS = 301
# Longer than the original context of the scaled rotary embeddings.
PROMPT = torch.randint(1, TOKENS, (70,), generator=torch.Generator().manual_seed(0)).tolist()
_SCALED = {"factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 50.0}
PLAIN = {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}}
LINEAR = {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 50.0}}
YARN = {"rope_parameters": _SCALED | {"rope_type": "yarn"}}
SHARP_YARN = {"rope_parameters": YARN["rope_parameters"] | {"attention_factor": 1.3}}
LLAMA3 = {
    "rope_parameters": _SCALED
    | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 3.0}
}
_NO_WINDOW = {"sliding_window": None, "use_sliding_window": False, "layer_types": None}
_UNBIASED = {"attention_bias": False}
# What each family's drawn keys need, for llama.cpp to express the model.
SUPPORTED = {
    "neox": {"attention_bias": True, "hidden_act": "gelu_fast", "hidden_size": 96},
    "gpt2": {},
    "llama": {},
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "granite": {},
    "qwen2": _NO_WINDOW,
    "qwen3": _NO_WINDOW | _UNBIASED,
    "qwen3_moe": {"mlp_only_layers": [], "norm_topk_prob": True},
    "olmo2": _UNBIASED,
    "olmoe": _UNBIASED
    | {"norm_topk_prob": False, "num_attention_heads": 4, "num_key_value_heads": 4},
}


def cases():
    for family, architecture in ARCHITECTURES.items():
        ropes = [LLAMA3 if architecture.has_rope_factors else PLAIN, YARN, LINEAR, SHARP_YARN]
        for seed, rope in enumerate(ropes):
            keys = SUPPORTED[family] | ({} if family == "gpt2" else rope)
            keys |= {"tie_word_embeddings": seed % 2 == 0}
            marks = [pytest.mark.slow] * bool(seed)
            yield pytest.param(family, seed, keys, id=f"{family}-{seed}", marks=marks)
    also_llama = {"rope_parameters": PLAIN["rope_parameters"], "sliding_window": None}
    yield pytest.param("phi3", 0, also_llama, id="phi3-as-llama", marks=pytest.mark.slow)


@torch.no_grad()
def errors_of(server, model, count):
    """Each log-probability's error along a greedy continuation, over the largest logit."""
    # The grammar keeps a random model to valid UTF-8. The probabilities are those before it.
    options = {"n_probs": TOKENS, "ignore_eos": True, "grammar": "root ::= [ -~]+"}
    result = server.complete(PROMPT, count, **options)
    text = torch.tensor([PROMPT + result["tokens"][:-1]])
    logits = model(text, use_cache=False).logits[0, len(PROMPT) - 1 :, :TOKENS]
    steps = [step["top_logprobs"] for step in result["completion_probabilities"]]
    by_id = [{each["id"]: each["logprob"] for each in step} for step in steps]
    found = torch.tensor([[step[token] for token in range(TOKENS)] for step in by_id])
    assert len(found) == count
    return (found - logits.log_softmax(1)).abs() / logits.abs().max()


@needs_llama_cpp
@pytest.mark.parametrize(("family", "seed", "keys"), [*cases()])
def test_llama_cpp_gives_the_log_probabilities_of_transformers(
    corpus, tmp_path, family, seed, keys
):
    model = saved_model(tmp_path / "model", corpus, family, seed, **keys)
    with serving(exported(tmp_path / "model", tmp_path / "model.gguf")) as server:
        errors = errors_of(server, model, 12)
    # llama.cpp looks GELU up in an fp16 table.
    assert errors.max() < (2e-3 if family in ("neox", "gpt2") else 2e-5)


@needs_llama_cpp
@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.01), ("bf16", 0.05)])
@pytest.mark.parametrize("family", [pytest.param("gpt2", marks=pytest.mark.slow), "mixtral"])
def test_half_precision_files_load(corpus, tmp_path, family, precision, tolerance):
    model = saved_model(tmp_path / "model", corpus, family, **SUPPORTED[family])
    file = exported(tmp_path / "model", tmp_path / "model.gguf", "--precision", precision)
    with serving(file) as server:
        assert 1e-5 < errors_of(server, model, 4).median() < tolerance


@pytest.mark.parametrize(
    ("family", "keys", "cause"),
    [
        ("neox", {"hidden_act": "relu"}, "activation is relu"),
        ("neox", {"attention_bias": False}, "use_bias_in_attn_linear is False"),
        ("mistral", {"sliding_window": 5}, "sliding_window_width"),
        ("qwen2", {"head_dim": 32}, "head_dim is 32"),
        ("qwen3", LLAMA3, "rope_scaling is .*llama3"),
        ("llama", {"rope_parameters": YARN["rope_parameters"] | {"beta_fast": 4.0}}, "beta_fast"),
        ("qwen3_moe", {"norm_topk_prob": False}, "moe_normalize_top_k is False"),
        ("qwen3_moe", {"mlp_only_layers": [1]}, "moe_dense_layers"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv is 8.0"),
        ("olmoe", {"num_key_value_heads": 2}, "num_kv_heads is 2"),
        ("gemma2", {}, "holds a gemma2 model, and GGUF export takes neox, "),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_refused(corpus, tmp_path, family, keys, cause):
    saved_model(tmp_path / "model", corpus, family, **SUPPORTED.get(family, {}) | keys)
    with refused(cause):
        exported(tmp_path / "model", tmp_path / "model.gguf")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
