"""Equal numbers do not show that anything was split. These count bytes and messages."""

import gc
import inspect
import time
from collections import Counter
from functools import partial

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from megatron.config import Config
from megatron.model import activation_checkpointing, count_parameters
from tests.support.harness import run_ranks
from tests.support.probes import layout, start

MICRO_BATCHES = 4


@pytest.fixture
def wide(tiny):
    """Weights that dwarf the activations, in enough blocks that one is a small part."""
    return tiny | {
        "num_layers": 16,
        "hidden_size": 128,
        "seq_length": 4,
        "pos_emb": "rotary",
        "no_weight_tying": True,
        "train_batch_size": None,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": MICRO_BATCHES,
    }


def model_bytes(values):
    return 4 * count_parameters(Config.from_values(values), 301)


def storage_bytes(tensors):
    plain = [t._local_tensor if isinstance(t, DTensor) else t for t in tensors if t is not None]
    storages = [tensor.untyped_storage() for tensor in plain if tensor.device.type == "cpu"]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def live_bytes():
    """All the tensors in the process, whoever holds them."""
    time.sleep(0.3)  # on a busy machine, gloo's threads let go of finished collectives late
    tensors = [thing for thing in gc.get_objects() if issubclass(type(thing), torch.Tensor)]
    return storage_bytes([*tensors, *(tensor.grad for tensor in tensors if tensor.is_leaf)])


def _memory(values):
    engine, batches = start(values, steps=2)
    engine.accumulate(batches[0])
    engine.update()
    shards = [shard.values for shard in engine.model.shards]
    states = [value for shard in shards for value in engine.optimizer.state_of(shard).values()]
    held = {"weights": sum(shard.nbytes for shard in shards), "state": storage_bytes(states)}
    passes = []

    def in_last_forward_pass(*_):
        passes.append(None)
        if len(passes) == MICRO_BATCHES:
            held["in_step"] = live_bytes()

    engine.model.module.blocks[2].register_forward_pre_hook(in_last_forward_pass)
    engine.accumulate(batches[1])
    return held


@pytest.mark.parametrize(
    ("data", "tensor", "pipe", "zero"),
    [
        *((2, 1, 1, zero) for zero in range(4)),
        (1, 2, 1, 0),
        (1, 4, 1, 0),
        (2, 1, 2, 2),
        (2, 2, 2, 3),
    ],
)
def test_each_rank_holds_its_share(wide, data, tensor, pipe, zero):
    part = model_bytes(wide) / tensor / pipe
    kept = part / data if zero else part
    # In fp32 and below stage 2, the masters are a part of the compute weights.
    compute_weights = [0, part - kept, part, 0][zero]
    gradients = part / data if zero >= 2 else part
    values = wide | layout(data, tensor, pipe, zero)
    for held in run_ranks(values["num_gpus"], _memory, values):
        assert held["weights"] == pytest.approx(kept, rel=0.02)
        assert held["state"] == pytest.approx(2 * kept, rel=0.02)
        # What is left is the block at work, the head, and FSDP's buffers for its neighbours.
        blocks = (held["in_step"] - 3 * kept - compute_weights - gradients) / (part * pipe / 16)
        assert 0 <= blocks < (4.5 if zero >= 2 else 1)


class Traffic(TorchDispatchMode):
    """Values that go into each kind of collective, and reads of a value by the host."""

    def __init__(self):
        super().__init__()
        self.values, self.calls = Counter(), Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.__name__.partition(".")[0].strip("_")
        self.calls[name] += 1
        if name in ("allreduce", "reduce_scatter_base"):
            self.values["reduced"] += (args[0][0] if name == "allreduce" else args[1]).numel()
        if name == "allgather_base":
            self.values["gathered"] += args[0].numel()
        return operator(*args, **kwargs or {})


def _traffic(values):
    engine, batches = start(values, steps=2)
    for batch in batches:
        with Traffic() as traffic:
            engine.accumulate(batch)
            engine.update()
    return traffic.values, traffic.calls


@pytest.mark.parametrize(
    ("zero", "pipe", "reductions", "gathers"),
    [(0, 1, 1, 0), (1, 1, 1, 1), (1, 2, 1, 1), (2, 1, MICRO_BATCHES, 1), (3, 1, MICRO_BATCHES, 8)],
)
def test_gradient_reductions_and_weight_gathers_in_a_step(wide, zero, pipe, reductions, gathers):
    values = wide | {"num_layers": 8} | layout(data=2, pipe=pipe, zero=zero)
    parameters = model_bytes(values) / 4 / pipe
    for moved, _ in run_ranks(2 * pipe, _traffic, values):
        assert moved["reduced"] / parameters == pytest.approx(reductions, rel=0.01)
        assert moved["gathered"] / parameters == pytest.approx(gathers, rel=0.02)


def test_sequence_parallelism_replaces_the_all_reduces(tiny):
    micro_batches, layers = 4, 3
    # Each branch reduces once forwards and once backwards, inside an operator of ours.
    fused = micro_batches * 4 * layers
    # The embedding and the head reduce once each.
    sums = micro_batches * 2
    # Two more all-reduces: the norms' gradients, all in one, and the gradient norm.
    kinds = ("mm_reduce", "all_gather_mm", "allreduce", "reduce_scatter_base")
    plain = run_ranks(2, _traffic, tiny | layout(tensor=2))[0][1]
    assert [plain[kind] for kind in kinds] == [fused, 0, sums + 2, 0]
    split = run_ranks(2, _traffic, tiny | layout(tensor=2, sequence=True))[0][1]
    assert [split[kind] for kind in kinds] == [fused, fused, 2, sums]


def test_a_step_reads_nothing_back_from_the_device(tiny):
    values = tiny | layout(2, 2, zero=1, sequence=True, precision="fp16", hidden_dropout=0.1)
    for _, calls in run_ranks(4, _traffic, values):
        assert calls["fused_adamw"] == 2  # with and without decay
        assert calls["local_scalar_dense"] == calls["nonzero"] == 0


def _live_micro_batches(values):
    engine, [batch] = start(values)
    live = [0]

    def on_forward(module, inputs, output):
        live.append(live[-1] + 1)
        output.register_hook(lambda _: live.append(live[-1] - 1))

    engine.model.module.blocks[0].register_forward_hook(on_forward)
    engine.accumulate(batch)
    return max(live)


@pytest.mark.parametrize(("schedule", "live"), [("1f1b", [3, 2, 1]), ("gpipe", [4, 4, 4])])
def test_live_micro_batches_on_each_stage(tiny, schedule, live):
    values = tiny | layout(pipe=3, pipeline_schedule=schedule)
    assert run_ranks(3, _live_micro_batches, values) == live


def _bytes_at_the_end_of_a_step(values):
    engine, batches = start(values, steps=2)
    engine.accumulate(batches[0])
    engine.update()
    passes, held = [], []

    def on_forward(*_):
        passes.append(None)
        if len(passes) == values["train_batch_size"]:
            held.append(live_bytes())

    engine.model.module.blocks[0].register_forward_pre_hook(on_forward)
    engine.accumulate(batches[1])
    return held[0]


def test_memory_does_not_grow_with_the_number_of_micro_batches(tiny):
    values = tiny | layout(pipe=3, hidden_size=256, pos_emb="rotary", hidden_dropout=0.1)
    values["train_micro_batch_size_per_gpu"] = 1
    few, many = (
        run_ranks(3, _bytes_at_the_end_of_a_step, values | {"train_batch_size": size})[1]
        for size in (4, 40)
    )
    one_state = 16 * 256 * 4
    assert (many - few) / 36 < one_state / 10  # the batch's own tokens


def _activation_bytes(values):
    # From PyTorch 2.15, a selective checkpoint must be told what to do about the hooks below.
    if (
        "respect_saved_tensors_hooks"
        in inspect.signature(activation_checkpointing.checkpoint).parameters
    ):
        activation_checkpointing.checkpoint = partial(
            activation_checkpointing.checkpoint, respect_saved_tensors_hooks=False
        )
    engine, [batch] = start(values)
    context = batch.contexts(engine.mesh.context)[0]
    gc.collect()  # or garbage from the start-up may be freed during the pass
    before = live_bytes()
    # The hooks make what autograd saves into Python objects, which can be counted.
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
        loss = engine.model.module(context.tokens, context=context)
    assert loss.requires_grad
    return live_bytes() - before


def test_recomputation_keeps_only_the_blocks_inputs(tiny):
    values = tiny | layout(tensor=2, max_position_embeddings=256, num_layers=8)
    one_input = 2 * 256 * 32 * 4
    plain, recomputed, partitioned = (
        run_ranks(2, _activation_bytes, values | keys)[0] / one_input
        for keys in (
            {},
            {"checkpoint_activations": True},
            {"checkpoint_activations": True, "partition_activations": True},
        )
    )
    assert plain > 8 * 8
    assert recomputed < 8 + 4
    assert recomputed - partitioned == pytest.approx(8 / 2, abs=0.1)


def _reduced_dtypes(values):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if "reduce_scatter" in operator.__name__:
                seen.add(args[1].dtype)
            return operator(*args, **kwargs or {})

    engine, [batch] = start(values)
    seen = set()
    with Watch():
        engine.accumulate(batch)
    return seen


@pytest.mark.parametrize(
    ("keys", "dtype"),
    [
        (layout(tensor=2, sequence=True), torch.bfloat16),
        (layout(tensor=2, sequence=True, fp32_allreduce=True), torch.float32),
        (layout(data=2, zero=1), torch.float32),
        (layout(data=2, zero=2, communication_data_type="bf16"), torch.bfloat16),
        (layout(data=2, zero=1, communication_data_type="bf16"), torch.float32),
        (layout(data=2, zero=1, data_types={"grad_accum_dtype": "bf16"}), torch.bfloat16),
    ],
)
def test_the_format_of_reductions(tiny, keys, dtype):
    assert run_ranks(2, _reduced_dtypes, tiny | keys | {"precision": "bf16"})[0] == {dtype}
