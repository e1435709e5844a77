"""This rank's part of the model, on its device."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch import config as functorch_config

from megatron.backends import DTYPES, backend_of
from megatron.config import Config, Schedule
from megatron.engines.fp8_weights import Fp8Weights
from megatron.engines.pipeline.p2p import PipelineP2P, XlaPipelineP2P
from megatron.engines.zero import Zero, apply_zero
from megatron.errors import UserError
from megatron.model import Context, Transformer
from megatron.model.activation_checkpointing import selective_checkpoint
from megatron.model.autotune import select_kernels
from megatron.model.ffn.moe.experts import Experts
from megatron.model.init import initial_values
from megatron.model.lora import add_adapters
from megatron.model.sequential import recursive_setattr
from megatron.mpu import Mesh, Shard, ShardedModule, symmetric_memory
from megatron.mpu.layers import ParallelLinear
from megatron.mpu.parameters import declared_parameters, declared_tensors
from megatron.optim.groups import build_optimizer, freeze
from megatron.optim.optimizer import Optimizer


class ShardedModel:
    """A rank's part of the model, built without ever holding more. Its weights start undefined.

    For training it is compiled and has fp32 master weights under ZeRO. Otherwise each data rank
    has its own weights in the compute dtype. A model that `teaches` runs forward passes beside a
    training one, so it is compiled too, and ZeRO 3 shards its weights.
    """

    fused_kernels: tuple[str, ...] = ()
    teacher: Any = None
    """The `batch.Teacher` that this model is distilled from."""

    def __init__(
        self,
        config: Config,
        vocab_size: int,
        mesh: Mesh,
        device: torch.device,
        training: bool,
        teaches: bool = False,
    ) -> None:
        self.config = config
        self.vocab_size = vocab_size
        self.mesh = mesh
        self.device = device
        self.dtype = DTYPES[config.precision.compute]
        on_xla = device.type == "xla"
        if on_xla:
            _check_runs_on_xla(config, training)
        with torch.device("meta"):
            self.module = Transformer(config, vocab_size, mesh, training)
            if training:  # otherwise they are merged on loading
                add_adapters(self.module, config.lora)
                freeze(self.module, config, vocab_size)
        _check_declarations(self.module, mesh)
        self._stateful = [
            module
            for module in self.module.modules()
            if isinstance(module, ShardedModule)
            and type(module).update_state is not ShardedModule.update_state
        ]
        self.compiled = (training or teaches) and not on_xla and compiles(config, device.type)
        if self.compiled:
            if folder := config.parallel.compile_cache:
                os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(folder).absolute())
            # A graph's cache key covers these functions' graphs. Otherwise each start traces them.
            functorch_config.autograd_cache_allow_custom_autograd_functions = True
        self.attention_backend, self.fused_kernels = select_kernels(
            self.module, config, mesh, device, training, self.compiled
        )
        states_dtype = self.dtype
        if on_xla and config.precision.xla_autocast:
            autocast = torch.autocast("xla", self.dtype, cache_enabled=False)
            self.module.forward = autocast(self.module.forward)  # type: ignore[method-assign]
            states_dtype = torch.float32
        self.p2p = (XlaPipelineP2P if on_xla else PipelineP2P)(self.module, mesh, states_dtype)
        self.zero: Zero | None = None
        self.parameters: dict[Shard, nn.Parameter] = {}
        self.fp8_weights: Fp8Weights | None = None
        self._transport: str | None = None
        splits = config.parallel.zero_optimization.stage == 3 and mesh.replicas.within.size > 1
        if teaches and self.compiled:
            self.module.compile_layers(device.type)
        if training:
            self._tune()
            self.zero = apply_zero(self.module, config, mesh, device)
            self.parameters = self.zero.parameters
            # Whole FP8 copies would undo ZeRO 3, whose passes cast each weight as they gather it.
            if config.precision.fp8 and not splits:
                self.fp8_weights = Fp8Weights(self.module, device, self.compiled)
        elif teaches and splits:
            from megatron.engines.zero.fsdp import FsdpZero  # slow to import

            self.zero = FsdpZero(self.module.eval().requires_grad_(False), config, mesh, device)
            self.parameters = self.zero.parameters
        else:
            # `to_empty` does the same with `empty_like`, which imports SymPy for meta tensors.
            self.module.to(self.dtype).eval()._apply(lambda x: x.new_empty(x.shape, device=device))
            for declared in declared_parameters(self.module):
                self.parameters[declared.unsharded(mesh)] = declared.tensor
        # State comes last, since DeepSpeed and `to` would cast it.
        for _, owner, attribute, spec in declared_tensors(self.module):
            if spec.role == "state":
                owner.register_buffer(attribute, torch.zeros(spec.local_shape, device=device))

    def _tune(self) -> None:
        parallel = self.config.parallel
        if self.config.precision.fp8:
            backend_of(self.device.type).check_fp8()
            recursive_setattr(self.module, "fp8", True, type_filter=ParallelLinear)
            # The grouped FP8 matmul returns only bf16.
            recursive_setattr(self.module, "fp8", self.dtype == torch.bfloat16, type_filter=Experts)
        if parallel.selective_recompute and not parallel.checkpoint_activations:
            for block in self.module.blocks:
                block.wrap_parts(selective_checkpoint)
            recursive_setattr(self.module, "regathers", True, type_filter=ParallelLinear)
        self._overlap_collectives()
        if self.compiled:
            self.module.compile_layers(self.device.type)

    def _overlap_collectives(self) -> None:
        axis = self.mesh.tensor
        if axis.size == 1 or axis.group is None or axis.collectives:
            return
        # Ranks with unequal shares compile different graphs, which could order the operators
        # differently, and may disagree on whether a layer fits FP8.
        layers = [m for m in self.module.modules() if isinstance(m, ParallelLinear)]
        is_even = all(layer.splits_evenly for layer in layers)
        if not (is_even and backend_of(self.device.type).compiles_own_operators):
            return
        recursive_setattr(self.module, "overlaps", True, type_filter=ParallelLinear)
        self._transport = "collectives"
        may_map = self.device.type == "cuda" and self.module.parallel.sequence
        if may_map and symmetric_memory.enable_if_usable(axis, self.device):
            self._transport = "symmetric memory"

    @property
    def shards(self) -> list[Shard]:
        """This rank's parts of the parameters, without the state."""
        return list(self.parameters)

    @property
    def state_shards(self) -> list[Shard]:
        """This rank's parts of the tensors of role `state`, which ZeRO does not shard."""
        state = (each for each in declared_tensors(self.module) if each.spec.role == "state")
        return [each.unsharded(self.mesh) for each in state]

    @property
    def trained_shards(self) -> list[Shard]:
        return [shard for shard, weight in self.parameters.items() if weight.requires_grad]

    @property
    def description(self) -> str:
        is_compiled = self.compiled or self.device.type == "xla"
        text = f"{self.device.type}, {'compiled' if is_compiled else 'eager'}"
        if self.attention_backend:
            text += f", attention_backend {self.attention_backend}"
        if self.fused_kernels:
            text += f", fused_kernels [{', '.join(self.fused_kernels)}]"
        if self._transport:
            text += f", tensor-parallel overlap by {self._transport}"
        if self.config.precision.fp8:
            layers = [m for m in self.module.modules() if isinstance(m, ParallelLinear)]
            fitting = sum(bool(layer.fp8_matrices()) for layer in layers)
            text += f", FP8 in {fitting} of this rank's {len(layers)} linear layers"
            if any(isinstance(m, Experts) and m.uses_fp8 for m in self.module.modules()):
                text += ", and in its experts"
        return text

    @property
    def peak_tflops(self) -> float | None:
        given = self.config.reporting.peak_theoretical_tflops
        return given or backend_of(self.device.type).peak_tflops(self.dtype)

    def peak_memory(self) -> int:
        """The highest peak of any rank, in bytes. Every rank calls this together."""
        return int(self.mesh.host.max_(torch.tensor(backend_of(self.device.type).peak_memory())))

    def initialize(self) -> None:
        model, seed = self.config.model, self.config.training.seed
        for shard in self.shards + self.state_shards:
            draw = partial(initial_values, model, seed, shard.name, shard.spec)
            shard.fill(shard.values, draw)

    def build_optimizer(self, schedule: Schedule) -> Optimizer:
        assert self.zero is not None
        shards, device, copies = self.trained_shards, self.zero.master_device, self.zero.copies
        return build_optimizer(self.config, schedule, shards, self.mesh, self.dtype, device, copies)

    @torch.no_grad()
    def update_state(self, skipped: Tensor) -> None:
        """Let layers update their state, after the optimizer step."""
        for kind in dict.fromkeys(type(each) for each in self._stateful):
            kind.update_states([each for each in self._stateful if type(each) is kind], skipped)

    def forward(self, context: Context) -> Tensor | None:
        """Pass one micro-batch down the pipeline. The last stage gets the head's output.

        In training, call `release` after the last of these passes.
        """
        return next(iter(self.p2p.forward([context])), None)

    def release(self) -> None:
        if self.zero:
            self.zero.release()


def compiles(config: Config, device_type: str) -> bool:
    backend = backend_of(device_type)
    possible = backend.can_compile()
    if config.parallel.compile and not possible:
        raise UserError(f"compile: true needs {backend.compiler_needs}. Install them.")
    return possible and config.parallel.compile is not False


def _check_declarations(model: Transformer, mesh: Mesh) -> None:
    """Refuse two mistakes of a layer's author that would otherwise train another model."""
    for declared in declared_tensors(model):
        name, spec = declared.name, declared.spec
        if declared.tensor._version:
            raise UserError(
                f"{name} was written to while it had no memory yet, so the values are lost. "
                "Give them as its ParamSpec's init, or with mpu.update_specs."
            )
        holds_all = spec.local_shape == spec.shape and spec.shape[spec.dim] > 1
        if holds_all and all(piece.copies.size < mesh.tensor.size for piece in spec.pieces):
            raise UserError(
                f"every tensor rank holds all of {name}, but it is not declared as replicated over "
                "them, so the copies would drift apart. Pass parallel.axis as its axis."
            )


def _check_runs_on_xla(config: Config, training: bool) -> None:
    if not training:
        raise UserError(
            "generation and eval_tasks do not work on device: xla, which compiles every new shape "
            "anew. A checkpoint loads anywhere: add --set device=cpu engine=torch, or use a GPU."
        )
    config.updated(device="xla")  # refuses what `auto` has let pass
