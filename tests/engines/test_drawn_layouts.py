"""Any model on any layout that the config accepts gives one process's gradients.

Cases are drawn from a seed ahead of time, so that one set of ranks serves them all.
"""

import random
from typing import get_args

import pytest

from megatron.config import Config
from megatron.config.pipeline import ScheduleName
from megatron.errors import UserError
from tests.support.probes import assert_same_step, first_steps

EITHER = [False, True]
MODEL_CHOICES = {
    "num_layers": [2, 3, 4, 5],
    "num_kv_heads": [1, 2, 4],
    "mlp_width": [24, 43],
    "pos_emb": ["learned", "rotary", "sinusoidal", "alibi", "rpe", "none"],
    "norm": ["layernorm", "rmsnorm", "scalenorm"],
    "activation": ["gelu", "swiglu"],
    "sliding_window_width": [None, None, 5],
    "hidden_dropout": [0, 0.1],
    "logit_z_loss": [0, 0.01],
    "gpt_j_residual": EITHER,
    "no_weight_tying": EITHER,
    "use_bias_in_mlp": EITHER,
    "use_qk_head_norm": EITHER,
    "eod_mask_loss": EITHER,
    "document_masking": EITHER,
    "moe_num_experts": [1, 1, 4],
    "moe_expert_width": [12],
    "moe_router_type": ["topk"],
    "moe_top_k": [1, 2],
    "moe_aux_loss_coeff": [0, 0.1],
}
LAYOUT_CHOICES = {
    "model_parallel_size": [1, 1, 2, 4],
    "pipe_parallel_size": [1, 1, 2, 3],
    "context_parallel_size": [1, 1, 2],
    "expert_parallel_size": [1, 2],
    "pipeline_schedule": get_args(ScheduleName),
    "zero_optimization": [{"stage": s, "cpu_offload": on} for s in range(4) for on in EITHER],
    "zero_shard_size": [None, None, 2],
    "sequence_parallel": EITHER,
    "checkpoint_activations": [False, False, True],
    "selective_recompute": [False, False, True],
    "train_micro_batch_size_per_gpu": [1, 2, 3],
}


def draw(chance, choices):
    return {key: chance.choice(options) for key, options in choices.items()}


def accepted_cases(base, ranks, count, seed):
    chance, cases = random.Random(seed), []
    while len(cases) < count:
        model = base | {"train_batch_size": 12} | draw(chance, MODEL_CHOICES)
        spread = model | draw(chance, LAYOUT_CHOICES) | {"num_gpus": ranks}
        try:
            config = Config.from_values(spread)
            config.training.batching(config.parallel.layout(ranks).data)
        except UserError:
            continue
        cases.append((model, spread))
    return cases


@pytest.mark.parametrize(
    ("ranks", "count"),
    [
        (4, 10),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(2, 30), (6, 15), (8, 20)]),
    ],
)
def test_a_drawn_model_on_a_drawn_layout(tiny, ranks, count):
    models, spread = zip(*accepted_cases(tiny, ranks, count, seed=ranks), strict=True)
    for values, actual, expected in zip(
        spread, first_steps(spread), first_steps(models), strict=True
    ):
        print({key: values[key] for key in (*MODEL_CHOICES, *LAYOUT_CHOICES)})  # shown on failure
        assert_same_step(actual, expected)
