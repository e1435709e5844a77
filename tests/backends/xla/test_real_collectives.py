"""The engine over XLA's own collectives and torch-xla's ZeRO-1 optimizer, as on Trainium."""

import pytest
import torch

from megatron.backends.xla import XlaBackend
from megatron.config import Config
from megatron.diagnostics.step_setup import StepSetup
from megatron.mpu import Mesh
from tests.backends.xla.runs import largest_difference
from tests.backends.xla.threads import ThreadBackend, run_threads
from tests.support.harness import run_ranks
from tests.support.probes import layout

STEPS = 20
# Threads meet only if they trace the same graph, so the tensor ranks get equal shares.
EVEN = {"make_vocab_size_divisible_by": 2, "hidden_dropout": 0.1, "gradient_clipping": 0.5}
LAYOUTS = {
    "tensor and data": layout(data=2, tensor=2, zero=1, sequence=True),
    "pipeline and data": layout(data=2, pipe=2, zero=1),
    "interleaved": layout(pipe=4, num_layers=6, pipeline_schedule="interleaved"),
}


class Folded(ThreadBackend):
    """Like 32 tensor ranks on trn2: tensor groups [0, 3] and [1, 2], so a data group is [3, 2]."""

    def rank_order(self, layout):
        return torch.tensor([0, 3, 1, 2])


def _steps(workload, mesh, device):
    engine = workload.engine(mesh, device)
    batches, losses, norms, graphs = workload.batches(engine.model, workload.batching), [], [], []
    for _ in range(STEPS):
        engine.accumulate(next(batches))
        result = engine.update()
        losses.append(float(result.loss.cpu()))
        norms.append(float(result.grad_norm.cpu()))
        graphs.append(XlaBackend().compiled_graphs() if device.type == "xla" else 0)
    return losses, norms, graphs, engine


def _on_xla(device, workload):
    mesh = Folded().connect(workload.config.parallel.layout(4))
    *results, engine = _steps(workload, mesh, device)
    masters = sum(shard.values.numel() for shard in engine.model.shards)
    weights = sum(weight.numel() for weight in engine.model.parameters.values())
    return *results, masters / weights, XlaBackend().host_fallbacks()


def _on_cpu(values):
    config = Config.from_values(values | layout() | {"device": "cpu"})
    return _steps(StepSetup(config, None, 1), Mesh(), torch.device("cpu"))[:2]


@pytest.mark.parametrize(
    "name", [*list(LAYOUTS)[:2], pytest.param("interleaved", marks=pytest.mark.slow)]
)
def test_four_devices_train_as_one_cpu_process(base, name):
    values = base | EVEN | LAYOUTS[name] | {"device": "xla"}
    workload = StepSetup(Config.from_values(values), None, 4)
    [(expected_losses, expected_norms)] = run_ranks(1, _on_cpu, values)
    assert max(expected_norms) > values["gradient_clipping"]
    for losses, norms, graphs, share, fallbacks in run_threads(4, _on_xla, workload):
        print(name, f"{largest_difference(losses, expected_losses):.1e}", graphs[-1])
        assert largest_difference(losses, expected_losses) < 1e-4
        # The optimizer's own norm would count the weights that tensor ranks share twice.
        assert largest_difference(norms, expected_norms) < 1e-4
        assert graphs[2] == graphs[-1]
        assert share == pytest.approx(0.5 if values["zero_optimization"]["stage"] else 1, abs=0.01)
        assert not fallbacks
