"""What the layout tests run on each rank, and how they put the ranks' answers together."""

from itertools import chain

from megatron.config import Settings
from megatron.diagnostics import assembly
from megatron.mpu.startup import world_size
from megatron.training.run import plan_run
from megatron.training.starting import build_engine
from tests.support.harness import run_ranks

GPT2 = {"bias_gelu_fusion": True}
PYTHIA = {
    "pos_emb": "rotary",
    "rotary_pct": 0.25,
    "gpt_j_residual": True,
    "no_weight_tying": True,
    "init_method": "small_init",
    "output_layer_init_method": "wang_init",
}
# One key/value head, tied embeddings and an MLP width that no tensor size divides.
LLAMA = {
    "pos_emb": "rotary",
    "norm": "rmsnorm",
    "activation": "swiglu",
    "mlp_width": 43,
    "num_kv_heads": 1,
    "use_bias_in_attn_linear": False,
    "use_bias_in_mlp": False,
}


def layout(data=1, tensor=1, pipe=1, zero=0, sequence=False, **more):
    return {
        "num_gpus": data * tensor * pipe,
        "model_parallel_size": tensor,
        "pipe_parallel_size": pipe,
        "zero_optimization": {"stage": zero},
        "zero_reduce_once": False,  # A tiny model's stage 2 would always run as stage 1.
        "sequence_parallel": sequence,
        **more,
    }


def start(values, steps=1):
    """This rank's engine and its first batches."""
    run = plan_run(Settings().updated(values, "the test"), world_size())
    engine = build_engine(run)
    batches = run.loader("train", engine.model)
    return engine, list(batches.stream(0, [run.config.seq_length] * steps))


def _perturb(engine):
    assembly.perturb(engine.model.shards)


def blocks_of(engine, pick):
    return assembly.held_blocks(engine.model.shards, pick)


def assemble(blocks_by_rank):
    """Whole tensors. Every value must be held by some rank, and its copies must be equal."""
    whole, unequal_copies = assembly.assemble(chain.from_iterable(blocks_by_rank))
    assert not unequal_copies
    assert not any(tensor.isnan().any() for tensor in whole.values())
    return whole


def _first_step(values):
    engine, [batch] = start(values)
    _perturb(engine)
    engine.accumulate(batch)
    gradients = blocks_of(engine, lambda shard: shard.values.grad / engine.gradient_scale)
    result = engine.update()
    return gradients, float(result.loss), float(result.grad_norm), engine.evaluate([batch])


def _first_steps(configs):
    return [_first_step(values) for values in configs]


def first_steps(configs):
    """`first_step` for configs with one number of ranks, which are started only once."""
    by_rank = run_ranks(configs[0].get("num_gpus", 1), _first_steps, configs)
    results = []
    for answers in zip(*by_rank, strict=True):
        assert len({answer[1:] for answer in answers}) == 1
        results.append((assemble([answer[0] for answer in answers]), *answers[0][1:]))
    return results


def first_step(values):
    """The whole gradients, the loss, the gradient norm, and the loss after the update."""
    return first_steps([values])[0]


def assert_same_step(actual, expected, tolerance=1e-5):
    assert actual[0].keys() == expected[0].keys()
    norm = assembly.total_norm(expected[0])
    for name, error in assembly.relative_errors(actual[0], expected[0]).items():
        assert error < tolerance, f"{name}: {error:.1e}"
    assert abs(actual[1] - expected[1]) < tolerance * expected[1]
    assert abs(actual[2] - norm) < tolerance * norm
    assert abs(actual[3] - expected[3]) < 10 * tolerance
