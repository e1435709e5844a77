"""`checkpoint_validation_with_forward_pass`: a loaded model must score a fixed input as it did."""

import math

import numpy as np
import torch

from megatron.checkpoint import NativeCheckpoint
from megatron.config import PrecisionConfig, Settings, build_section
from megatron.engines import Batch, TorchEngine
from megatron.errors import UserError
from megatron.training.run import Run

# Layouts and kernels round differently.
_TOLERANCE = {"fp32": 1e-5, "fp16": 2e-3, "bf16": 1e-2}


def probe_loss(engine: TorchEngine, run: Run) -> float | None:
    config = run.config
    if not config.checkpoint.checkpoint_validation_with_forward_pass:
        return None
    ids = np.random.RandomState(0).randint(run.vocab_size, size=(1, 1, config.seq_length + 1))
    sample = torch.from_numpy(ids).to(engine.model.device)
    return engine.evaluate([Batch(sample[..., :-1], sample[..., 1:], [0])])


def check_probe_loss(engine: TorchEngine, run: Run) -> None:
    """Compare with the stored loss. Only a resumed run has the same model and input."""
    source = run.source
    if not isinstance(source, NativeCheckpoint) or run.start.data_plan is None:
        return
    stored = source.manifest.probe_loss
    if stored is None or (loss := probe_loss(engine, run)) is None:
        return
    saved_in = build_section(PrecisionConfig, Settings().updated(source.settings, source.location))
    dtypes = (run.config.precision.compute, saved_in.compute)
    if not math.isclose(loss, stored, rel_tol=max(_TOLERANCE[name] for name in dtypes)):
        raise UserError(
            f"checkpoint_validation_with_forward_pass: the model loaded from {source.location} "
            f"scores {loss} on the fixed input, and scored {stored} when it was saved. The code "
            "or the hardware now computes another function."
        )
