"""The allocator's own count of the bytes that a training rank holds."""

import gc
import itertools
from dataclasses import replace

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.fake_job import fake_job
from megatron.config import Config
from megatron.engines import Batch, ShardedModel, TorchEngine
from megatron.mpu.startup import join_job
from megatron.planner import Job, cpu_device
from megatron.planner.memory import memory_by_rank

MODEL = {
    "num_layers": 4,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
    "device": "cpu",
    "compile": False,
}
LLAMA = {
    "pos_emb": "rotary",
    "norm": "rmsnorm",
    "activation": "swiglu",
    "num_kv_heads": 2,
    "mlp_width": 192,
    "no_weight_tying": True,
    "use_bias_in_mlp": False,
    "use_bias_in_attn_linear": False,
}


def job_of(values, world_size, device=None):
    """`make_vocab_size_divisible_by` is the vocabulary."""
    config = Config.from_values(values)
    layout = config.parallel.layout(world_size)
    vocab_size = config.model.padded_vocab_size(1)
    if device is None:  # tensors alone, on a process group that copies nothing
        bare = {"runtime_gib": 0, "compiler_gib": 0, "copies_to_scatter": False}
        device = replace(cpu_device(world_size), **bare)
    return Job.of(config, vocab_size, layout, config.training.batching(layout.data), device)


def estimated_and_held(values, world_size=1, rank=0):
    """One rank's estimate, and its peak over building the model and two steps.

    The group is fake: the profiler misses what gloo's threads free, and would count it for ever.
    """
    job = job_of(values, world_size)
    with fake_job(rank, world_size):
        mesh, device = join_job(job.config)
        gc.collect()
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            torch.autograd._enable_record_function(False)  # only the allocations are wanted
            two_steps(job, mesh, device)
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return list(memory_by_rank(job))[mesh.pipe.rank].total, max(itertools.accumulate(changes))


def two_steps(job, mesh, device):
    config, batching, vocab_size = job.config, job.batching, job.vocab_size
    model = ShardedModel(config, vocab_size, mesh, device, training=True)
    engine = TorchEngine(model, config.optim.schedule(10))
    generator = torch.Generator().manual_seed(0)
    for shard in model.shards:
        shard.values.normal_(0, 0.02, generator=generator)
    shape = (batching.accumulation, batching.micro, config.seq_length)
    tokens = torch.randint(vocab_size, shape, generator=generator)
    for _ in range(2):
        engine.accumulate(Batch(tokens, tokens, [0] * batching.accumulation))
        engine.update()
