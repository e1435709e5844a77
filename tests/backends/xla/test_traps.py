"""Ways in which torch-xla gives a wrong result, or loses its speed, without an error.

Those that need several ranks are in `test_training.py` and `test_real_collectives.py`.
"""

import gc
import os
import sys

import pytest
import torch
import torch.distributed as dist

from megatron.backends import readable, xla_backend
from megatron.config import Layout
from megatron.diagnostics import assembly
from megatron.engines.gradients import gradient_of
from megatron.errors import UserError
from megatron.model import Context
from megatron.mpu import Mesh
from tests.support.harness import run_ranks
from tests.support.probes import assemble, start

SMALL = {"device": "xla", "num_layers": 1, "train_batch_size": 2, "eval_iters": 0}


def _gradients(values):
    engine, [batch] = start(values)
    engine.accumulate(batch)
    return assemble([assembly.held_blocks(engine.model.shards, gradient_of)])


def _recomputation(values):
    import torch_xla

    plain = _gradients(values)
    recomputed = _gradients(values | {"checkpoint_activations": True})
    undropped = _gradients(values | {"attention_dropout": 0})
    x = torch.ones(4, device=torch_xla.device(), requires_grad=True)
    xla_backend().activation_checkpoint(torch.sin, x).sum().backward()
    return plain, recomputed, undropped, torch_xla._XLAC._get_xla_tensors_hlo([x.grad])


def test_recomputation_draws_the_same_masks_and_is_not_optimised_away(base):
    values = base | SMALL | {"attention_dropout": 0.3}
    [(plain, recomputed, undropped, program)] = run_ranks(1, _recomputation, values)
    assert max(assembly.relative_errors(recomputed, plain).values()) < 1e-5
    assert max(assembly.relative_errors(undropped, plain).values()) > 1e-2
    assert "opt-barrier" in program


def _contexts_alive(values):
    engine, batches = start(values, steps=4)
    counts = []
    for batch in batches:
        engine.accumulate(batch)
        engine.update()
        gc.collect()
        counts.append(sum(type(thing) is Context for thing in gc.get_objects()))
    return counts


def test_activation_checkpointing_keeps_no_finished_micro_batch(base):
    [counts] = run_ranks(1, _contexts_alive, base | SMALL | {"checkpoint_activations": True})
    assert counts[-1] == counts[0]


def _state(engine):
    masters = [shard.values for shard in engine.model.shards]
    moments = [t for values in masters for t in engine.optimizer.state_of(values).values()]
    return [readable(t.detach()) for t in (*masters, *moments, *engine.model.parameters.values())]


def _good_bad_good(values):
    engine, batches = start(values, steps=3)
    steps = []
    for batch, factor in zip(batches, (1.0, torch.nan, 1.0), strict=True):
        engine.accumulate(batch)
        gradient_of(engine.model.shards[0]).copy_(torch.full((1,), factor).to(engine.model.device))
        result = engine.update()
        steps.append(
            (bool(readable(result.skipped)), int(readable(result.updates)), _state(engine))
        )
    head, embedding = engine.model.module.sequential[-1], engine.model.module.sequential[0]
    return steps, head.output_layer.weight is embedding.word_embeddings.weight


def test_a_step_that_is_not_finite_changes_nothing_and_tied_weights_stay_one(base):
    [(steps, is_tied)] = run_ranks(1, _good_bad_good, base | SMALL)
    assert [step[:2] for step in steps] == [(False, 1), (True, 1), (False, 2)]
    first, skipped, last = (step[2] for step in steps)
    assert all(map(torch.equal, first, skipped))
    assert all(t.isfinite().all() for t in last) and not torch.equal(first[0], last[0])
    assert is_tied


def _counters():
    backend = xla_backend()
    x = torch.arange(8.0).to(backend.claim_device(0))
    torch.ones(1, requires_grad=True).sum().backward()  # before the claim, this would break XLA's
    x.clone().requires_grad_().sum().backward()
    graphs = []
    for offset in (1, 2, 2):
        x[offset : offset + 2].cpu()
        graphs.append(backend.compiled_graphs())
    before = backend.host_fallbacks()
    x[x > 3].cpu()
    return graphs, before, backend.host_fallbacks()


def test_the_counters_show_a_moving_slice_and_a_boolean_index():
    [(graphs, before, after)] = run_ranks(1, _counters)
    assert graphs[0] + 1 == graphs[1] == graphs[2]
    assert before == [] and "aten::nonzero" in after


def _sums():
    import torch_xla.runtime as xr

    backend = xla_backend()
    device, rank = backend.claim_device(0), torch.tensor([1.0 + dist.get_rank()])
    mesh = Mesh.connect(Layout(data=2), backend)
    sums = float(mesh.data.sum_(rank.to(device)).cpu()), float(mesh.data.sum_(rank))
    xr.device_type = lambda: "NEURON"
    with pytest.raises(UserError, match="of 2 is device 0 of 1 for XLA"):
        Mesh.connect(Layout(data=2), backend)
    return sums


def test_processes_that_xla_takes_for_worlds_of_one_are_staged_or_refused():
    assert run_ranks(2, _sums) == [(3, 3), (3, 3)]


def _defaults():
    del os.environ["PJRT_DEVICE"], os.environ["TPU_SKIP_MDS_QUERY"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "torch_xla", None)  # so that it cannot start
        with pytest.raises(ImportError):
            xla_backend().claim_device(0)
    return os.environ["PJRT_DEVICE"], os.environ["TPU_SKIP_MDS_QUERY"]


def test_the_search_for_tpus_is_off_before_torch_xla_is_imported():
    assert run_ranks(1, _defaults) == [("CPU", "1")]
