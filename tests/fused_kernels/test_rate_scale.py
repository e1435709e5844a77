"""A parameter group's `lr_scale` in each implementation of AdamW, against PyTorch's."""

import pytest
import torch

from megatron.backends import backend_of
from megatron.config import OptimConfig
from megatron.optim import Optimizer, updater
from tests.fused_kernels.cases import DEVICE, needs_triton


@pytest.mark.parametrize("path", ["fused", "plain", pytest.param("triton", marks=needs_triton)])
def test_each_adamw_path_scales_a_groups_rate(path, monkeypatch):
    device = torch.device(DEVICE if path == "triton" else "cpu")
    monkeypatch.setattr(backend_of("cpu"), "has_fused_adamw", path != "plain")
    monkeypatch.setattr(updater, "runs_triton", lambda _: path == "triton")
    torch.manual_seed(0)
    weights, scales = list(torch.randn(2, 40, device=device)), (1, 0.3)
    twins = [weight.clone() for weight in weights]
    config = OptimConfig(lr=0.1, warmup=0, lr_decay_style="linear")
    groups = [{"params": [w], "lr_scale": scale} for w, scale in zip(weights, scales, strict=True)]
    optimizer = Optimizer(config, config.schedule(4), groups, device, True)
    reference = torch.optim.AdamW([{"params": [twin]} for twin in twins], weight_decay=0.1)
    for rate in (0.1, 0.075, 0.05):
        for weight, twin, scale, group in zip(
            weights, twins, scales, reference.param_groups, strict=True
        ):
            weight.grad = torch.randn_like(weight)
            twin.grad, group["lr"] = weight.grad.clone(), rate * scale
        optimizer.step(torch.tensor(1.0), torch.tensor(False))
        reference.step()
    torch.testing.assert_close(weights, twins)
