"""Rules of thumb for a model's shape and its training. They span the shipped Llama configs."""

import math
from typing import Any, NamedTuple

from megatron.config import ModelConfig
from megatron.config.model.shape import round_up

TOKENS_PER_PARAMETER = 20
MOST_EPOCHS = 4
_WIDTHS = [64, 96, 128, 192, *range(256, 1024, 128), 1024, 1536, *range(2048, 32769, 1024)]
_LLAMA = {
    "pos_emb": "rotary",
    "norm": "rmsnorm",
    "rms_norm_epsilon": 1e-5,
    "activation": "swiglu",
    "use_bias_in_attn_linear": False,
    "use_bias_in_mlp": False,
}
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
        keys = _block(width) | {"max_position_embeddings": seq_length} | _LLAMA
        model = ModelConfig(num_layers=1, **keys)
        embeddings = model.padded_vocab_size(vocab_size) * width * (1 + model.no_weight_tying)
        multiple = 4 if width >= 4096 else 1  # for even pipeline stages
        layers = (parameters - embeddings) / model.block_weights(0)
        layers = max(multiple * round(layers / multiple), 2)
        size_error = math.log((embeddings + layers * model.block_weights(0)) / parameters)
        depth_error = math.log(layers / (width ** (2 / 3) / 7.5))
        return 5 * abs(size_error) + abs(depth_error), {"num_layers": layers} | keys

    return min(map(fitted, _WIDTHS), key=lambda each: each[0])[1]


def _block(width: int) -> dict[str, Any]:
    is_large = width >= 2048
    heads = width // (128 if is_large else 64 if width >= 256 else 32)
    return {
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_kv_heads": 8 if is_large else heads,
        "mlp_width": round_up(8 * width // 3, 256 if width >= 512 else 32),
        "no_weight_tying": is_large,
    }


def batch_size(tokens: int, seq_length: int, world_size: int) -> int:
    """A batch whose tokens grow as the square root of the run's, and that the ranks divide."""
    for_a_rank = 3 * math.sqrt(tokens) / seq_length / world_size
    return world_size * 2 ** max(round(math.log2(for_a_rank)), 0)


def optimizer(width: int, steps: int) -> KeyGroup:
    rate = float(f"{4e-3 * (128 / width) ** 0.75:.1e}")
    keys = {
        "optimizer": {"type": "AdamW", "params": {"lr": rate, "betas": [0.9, 0.95], "eps": 1e-8}},
        "min_lr": float(f"{rate / 10:.1e}"),
        "lr_decay_style": "cosine",
        "warmup": 0.05 if steps < 10_000 else 0.01,
        "weight_decay": 0.1,
        "gradient_clipping": 1.0,
    }
    comment = (
        "Optimizer. The peak rate is a rule of thumb for this width, and the first thing to tune. "
        "`warmup` is a share of the run."
    )
    return KeyGroup(comment, keys)


def intervals(steps: int, step_seconds: float, valid_steps: float) -> KeyGroup:
    """The keys for saving, validating and logging. The validation set has `valid_steps` batches."""
    period = _rounded_down(min(steps / 10, _SECONDS_BETWEEN_SAVES / step_seconds))
    keys = {
        "checkpoint_factor": period,
        "keep_last_n_checkpoints": 3,
        "eval_interval": period,
        "eval_iters": min(math.ceil(valid_steps), 10),
        "log_interval": min(_rounded_down(period / 10), 10),
    }
    return KeyGroup("Steps between checkpoints, validations and lines of the log.", keys)


def _rounded_down(steps: float) -> int:
    """The number rounded down to one significant digit, and at least 1."""
    whole = max(int(steps), 1)
    return whole - whole % 10 ** (len(str(whole)) - 1)
