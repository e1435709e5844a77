"""Rules of thumb for a model's shape and its training.

In the tuning runs (170 steps, one seed, noise of about 0.02), the QK norm lowered the loss by 0.16,
an untied output layer by 0.10, and a momentum of 0.85 in place of 0.95 by 0.10. Multipliers, a
higher rate for the embedding and other lengths of the decay gained nothing.
"""

import math
from typing import Any, NamedTuple

from megatron.config import ModelConfig
from megatron.config.model.shape import round_up

TOKENS_PER_PARAMETER = 20
MOST_EPOCHS = 4
_WIDTHS = [64, 96, 128, 192, *range(256, 1024, 128), 1024, 1536, *range(2048, 32769, 1024)]
_QWEN3 = {
    "pos_emb": "rotary",
    "norm": "rmsnorm",
    "rms_norm_epsilon": 1e-5,
    "activation": "swiglu",
    "use_bias_in_attn_linear": False,
    "use_bias_in_mlp": False,
    "use_qk_head_norm": True,
    "use_mup": True,
    "mup_base_hidden_size": 64,
    "mup_base_num_layers": 4,
}
_TUNED_RATE, _TUNED_STEPS = 1e-2, 200
_SHORT_RUN_STEPS = 2000
_SECONDS_BETWEEN_SAVES = 1800


class KeyGroup(NamedTuple):
    """Config keys, under the comment that explains them."""

    comment: str
    keys: dict[str, Any]


def default_seq_length(parameters: int) -> int:
    limits = {10**7: 128, 10**8: 1024, 2 * 10**9: 2048}
    return next((length for limit, length in limits.items() if parameters < limit), 4096)


def model_keys(parameters: int, vocab_size: int, seq_length: int) -> dict[str, Any]:
    """The shape that best meets both the size and the usual depth for its width."""

    def fitted(width: int) -> tuple[float, dict[str, Any]]:
        keys = block_keys(width, seq_length)
        # A second table costs no time, and is left out only where it would be much of the size.
        keys["no_weight_tying"] = 4 * vocab_size * width < parameters
        model = ModelConfig(num_layers=1, **keys)
        embeddings = model.padded_vocab_size(vocab_size) * width * (1 + model.no_weight_tying)
        multiple = 4 if width >= 4096 else 1  # for even pipeline stages
        layers = (parameters - embeddings) / model.block_weights(0)
        layers = max(multiple * round(layers / multiple), 2)
        size_error = math.log((embeddings + layers * model.block_weights(0)) / parameters)
        depth_error = math.log(layers / (width ** (2 / 3) / 7.5))
        return 5 * abs(size_error) + abs(depth_error), {"num_layers": layers} | keys

    return min(map(fitted, _WIDTHS), key=lambda each: each[0])[1]


def block_keys(width: int, seq_length: int) -> dict[str, Any]:
    """The keys of a model of this width, apart from its depth and its output layer."""
    is_large = width >= 2048
    head_width = 128 if is_large else 64 if width >= 256 else 32
    return {
        "hidden_size": width,
        "num_attention_heads": width // head_width,
        "num_kv_heads": 8 if is_large else width // head_width,
        "mlp_width": round_up(8 * width // 3, 256 if width >= 512 else 32),
        "max_position_embeddings": seq_length,
        **_QWEN3,
        # The QK norm fixes the queries' size, so attention keeps its usual scale.
        "mup_attn_temp": round(head_width**-0.5, 4),
    }


def batch_size(tokens: int, seq_length: int, world_size: int) -> int:
    """A batch whose tokens grow as the square root of the run's, and that the ranks divide."""
    for_a_rank = 3 * math.sqrt(tokens) / seq_length / world_size
    return world_size * 2 ** max(round(math.log2(for_a_rank)), 0)


def optimizer(steps: int, with_muon: bool = True) -> KeyGroup:
    """The rate falls slowly with the steps, and rate x weight decay x steps is at most 5."""
    rate = float(f"{_TUNED_RATE * min(_TUNED_STEPS / steps, 1) ** 0.125:.1e}")
    is_short = steps < _SHORT_RUN_STEPS
    name, betas = ("Muon", [0.8, 0.95]) if with_muon else ("AdamW", [0.9, 0.95])
    params = {"lr": rate, "betas": betas, "eps": 1e-8}
    keys = {
        "optimizer": {"type": name, "params": params},
        **({"muon_momentum": 0.85 if is_short else 0.95} if with_muon else {}),
        "weight_decay": float(f"{min(5 / (rate * steps), 0.1):.1e}"),
        "lr_decay_style": "wsd",
        "warmup_steps": min(steps // 100, 2000),
        "wsd_decay_fraction": 0.5 if is_short else 0.3,
        "gradient_clipping": 1.0,
    }
    comment = (
        "Optimizer. The learning rate warms up, stays level, and then decays to 0. Tune it first: "
        "with muP, `deepy sweep` can find it on a narrower model."
    )
    return KeyGroup(comment, keys)


def intervals(steps: int, step_seconds: float, valid_tokens: int) -> KeyGroup:
    """The keys for saving, validating and logging."""
    period = _rounded_down(min(max(steps / 10, 10), _SECONDS_BETWEEN_SAVES / step_seconds))
    keys = {
        "checkpoint_factor": period,
        "keep_last_n_checkpoints": 3,
        "eval_interval": period,
        **({"valid_tokens": valid_tokens} if valid_tokens else {"eval_iters": 0}),
        "log_interval": min(period, 10) if steps >= 100 else 1,
        "neox_log_lines": False,
    }
    return KeyGroup("How often to save, validate and log, in steps, and the log's format.", keys)


def _rounded_down(steps: float) -> int:
    """The number rounded down to one significant digit, and at least 1."""
    whole = max(int(steps), 1)
    return whole - whole % 10 ** (len(str(whole)) - 1)
