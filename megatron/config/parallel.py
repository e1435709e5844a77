"""Settings that change how a run is laid out and executed, and never what it computes."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from megatron.config.model import LayerLayout, ModelConfig
from megatron.config.pipeline import PipelineConfig
from megatron.config.section import DeepSpeedBlock, LocalPath, Section, require
from megatron.errors import UserError

BlockKernel = Literal["norm", "rotary", "activation"]


@dataclass(frozen=True)
class Layout:
    """How many ranks lie along each axis."""

    data: int = 1
    tensor: int = 1
    pipe: int = 1
    context: int = 1
    expert: int = 1
    """The number of neighbouring replicas that split the experts. It adds no ranks."""
    copies: int = 1
    """The number of groups of replicas, inside each of which ZeRO shards. It adds no ranks."""
    folded: bool = False
    """Whether the pipeline runs down the ranks and back, so that its first rank has the head."""

    @property
    def replicas(self) -> int:
        """Ranks that compute with the same weights, on other tokens."""
        return self.data * self.context

    @property
    def world_size(self) -> int:
        return self.replicas * self.tensor * self.pipe

    def __str__(self) -> str:
        text = f"{self.data} data x {self.tensor} tensor x {self.pipe} pipeline"
        text += f" x {self.context} context" * (self.context > 1)
        text += f", experts over {self.expert}" * (self.expert > 1)
        return text + f", ZeRO in groups of {self.replicas // self.copies}" * (self.copies > 1)


class Offload(DeepSpeedBlock):
    device: Literal["none", "cpu"] = "none"
    """`cpu` offloads to host memory."""


class ZeroConfig(DeepSpeedBlock):
    stage: Annotated[int, Field(ge=0, le=3)] = 0
    """What the data-parallel ranks shard. Stage 1 shards the master weights and the optimizer
    state, stage 2 also the gradients, and stage 3 also the weights."""
    offload_optimizer: Offload = Offload()
    """Keep the master weights and the optimizer state on the host, and run the update there. At
    stages 2 and 3 the GPU still holds its shard of the weights in fp32. Muon cannot be
    offloaded."""
    cpu_offload: bool = False
    """An older spelling of `offload_optimizer: {device: cpu}`."""
    offload_param: Offload = Offload()
    """At stage 3 with `engine: deepspeed`, offload the weights as well as the optimizer. At stage 3
    with the default engine, only the optimizer is offloaded."""
    cpu_offload_params: bool = False
    """An older spelling of `offload_param: {device: cpu}`."""

    @property
    def offloads_weights(self) -> bool:
        return self.stage == 3 and (self.cpu_offload_params or self.offload_param.device == "cpu")

    @property
    def offloads(self) -> bool:
        return self.cpu_offload or self.offload_optimizer.device == "cpu" or self.offloads_weights


class ParallelConfig(PipelineConfig):
    """Parallelism and memory"""

    ONE_PROCESS: ClassVar[dict[str, Any]] = {
        "model_parallel_size": None,
        "pipe_parallel_size": None,
        "pipeline_schedule": None,
        "context_parallel_size": None,
        "expert_parallel_size": None,
        "zero_shard_size": None,
        "engine": None,
    }
    """Overrides that undo every axis."""

    model_parallel_size: NonNegativeInt = 1
    """Number of tensor-parallel ranks. It must divide the number of heads, and must divide
    `num_kv_heads` or be a multiple of it."""
    context_parallel_size: PositiveInt = 1
    """Number of ranks that split each sample's tokens. It must divide `seq_length` and every length
    of a curriculum; with `sequence_parallel`, its product with `model_parallel_size` must. Lengths
    that are a multiple of 256 times this size run fastest."""
    expert_parallel_size: PositiveInt = 1
    """Split the experts over this many neighbouring data and context ranks; no ranks are added. It
    must divide both the number of those ranks and `moe_num_experts`."""
    sequence_parallel: bool = False
    """Split the norms, dropout and residual stream by token over the tensor-parallel ranks."""
    fp32_allreduce: bool = False
    """Use fp32 when the tensor-parallel ranks all-reduce half-precision activations."""
    zero_optimization: ZeroConfig = ZeroConfig()
    """ZeRO sharding and offload, in DeepSpeed's format."""
    zero_shard_size: PositiveInt | None = None
    """Hybrid sharding: ZeRO shards within groups of this many neighbouring data and context ranks,
    and the groups all-reduce their gradients once a step. For one group on each host, use the
    host's GPUs divided by `model_parallel_size`."""
    zero_reduce_once: bool = True
    """Run ZeRO stage 2 as stage 1 if a step has several micro-batches and unsharded gradients are
    estimated to fit in 85% of the usable memory. Gradients are then reduced once a step instead of
    after every micro-batch. It has no effect with `engine: deepspeed` or a 16-bit
    `grad_accum_dtype`."""
    checkpoint_activations: bool = False
    """Activation checkpointing: keep only each block's input, and recompute the block in the
    backward pass. It overrides `selective_recompute`."""
    checkpoint_num_layers: PositiveInt = 1
    """With `checkpoint_activations`, the number of consecutive blocks that are recomputed
    together."""
    selective_recompute: bool = False
    """Selective activation checkpointing: keep the outputs of matmuls and attention, and recompute
    everything else. No matmul runs twice."""
    partition_activations: bool = False
    """With `checkpoint_activations`, shard the saved inputs over the tensor-parallel ranks."""
    checkpoint_in_cpu: bool = False
    """With `checkpoint_activations`, keep the saved inputs in host memory."""
    device: Literal["auto", "cpu", "cuda", "xla", "neuron"] = "auto"
    """The device to run on. `auto` uses GPUs or Trainium if the host has them, and otherwise the
    CPU."""
    engine: Literal["torch", "deepspeed", "xla"] = "torch"
    """The implementation of ZeRO and gradient reduction. `engine: xla` and `device: xla` imply each
    other."""
    attention_backend: Literal[
        "auto", "cudnn", "flash", "efficient", "flash3", "flash4", "flex"
    ] = "auto"
    """The GPU attention kernel. `flash` (FlashAttention-2), `cudnn`, `efficient` and `flex` come
    with PyTorch; `flash3` (Hopper) and `flash4` (Hopper, Blackwell) need their own packages and
    have no dropout. `auto` times the installed kernels, except in inference, under `deterministic`
    and with `attention_dropout`. A named kernel that fails the start-up check stops the run."""
    scan_backend: Literal["auto", "torch", "fla"] = "auto"
    """The GPU kernels for recurrent mixers. `auto` uses `fla-core` if it is installed, passes a
    start-up check and is faster. `fla` stops the run if `fla-core` cannot be used. `torch` uses
    plain PyTorch, as `deterministic` does."""
    compile: bool | None = None
    """Compile the blocks with `torch.compile`. It is on by default if the device's compiler is
    installed, except in a CPU run of under 4e12 FLOPs in all, which is a minute or two. It has no
    effect on XLA."""
    compile_cache: LocalPath | None = None
    """A folder that keeps compiled code, so that the next start need not compile. By default the
    cache is in the host's temporary folder. deepy runs the cached code, so only you should be able
    to write to the folder."""
    cuda_graphs: bool = False
    """Capture a micro-batch's forward and backward passes as a CUDA graph, which helps small models
    whose GPU waits for the host. Gradients are then reduced after the last micro-batch. It needs
    plain data parallelism at ZeRO stage 0 or 1, with no dropout, experts or document masking."""
    deterministic: bool = False
    """Use only kernels whose results repeat bit for bit, and do not choose kernels by timing. CPU
    runs are always deterministic."""

    @model_validator(mode="before")
    @classmethod
    def _xla_engine_takes_xla(cls, values: dict[str, Any]) -> dict[str, Any]:
        engine, device = (str(values.get(key) or "auto").lower() for key in ("engine", "device"))
        if engine != "xla":
            return values
        require(
            device in ("auto", "xla"),
            f"engine: xla does not work with device: {device}. Remove one or the other.",
        )
        return values | {"device": "xla"}

    @property
    def tensor(self) -> int:
        return max(self.model_parallel_size, 1)

    @property
    def layer_layout(self) -> LayerLayout:
        context, expert = self.context_parallel_size, self.expert_parallel_size
        return LayerLayout(self.tensor, context, expert, self.sequence_parallel)

    @property
    def ranks_per_model(self) -> int:
        """The fewest ranks that the layout runs on. Any multiple serves too."""
        context, expert = self.context_parallel_size, self.expert_parallel_size
        return self.tensor * self.pipe * math.lcm(context, expert, self.zero_shard_size or 1)

    def layout(self, world_size: int) -> Layout:
        context, expert = self.context_parallel_size, self.expert_parallel_size
        if world_size < 1 or world_size % self.ranks_per_model:
            keys = ["model_parallel_size", "pipe_parallel_size", "context_parallel_size"]
            keys += ["expert_parallel_size", "zero_shard_size"]
            named = [f"{key} ({size})" for key in keys if (size := getattr(self, key) or 1) > 1]
            raise UserError(
                f"{' with '.join(named) or 'the layout'} needs a multiple of "
                f"{self.ranks_per_model} processes, but there are {world_size}. Change the "
                "layout, or num_gpus."
            )
        replicas = world_size // (self.tensor * self.pipe)
        copies = replicas // (self.zero_shard_size or replicas)
        data, folded = replicas // context, self.stages.folded
        return Layout(data, self.tensor, self.pipe, context, expert, copies, folded)

    def splits_weights(self, layout: Layout) -> bool:
        zero_splits = layout.replicas > layout.copies and self.zero_optimization.stage > 0
        return layout.tensor > 1 or layout.expert > 1 or zero_splits

    def check_fits(self, model: ModelConfig) -> None:
        model.check_layout(self.layer_layout)
        self.check_stages(model)
        require(
            self.zero_optimization.stage < 2 or not self.stages.splits_backward,
            f"pipeline_schedule {self.pipeline_schedule} defers weight gradients, which needs "
            "zero_optimization at stage 0 or 1. Lower the stage, or use interleaved.",
        )


class KernelConfig(Section):
    """Kernels"""

    fused_kernels: list[BlockKernel] | None = None
    """The optional Triton kernels to use on a GPU; `[]` turns them off. By default, training uses
    those that are faster in a timing at start-up, and inference uses none. Under `deterministic` an
    eager run uses all three and a compiled run none; a compiled FP8 run also uses none."""
    scaled_upper_triang_masked_softmax_fusion: bool = False
    """Use deepy's Triton softmax in attention calls for which PyTorch has no fused kernel. It never
    replaces a fused attention kernel."""
    scaled_masked_softmax_fusion: bool = False
    """The same as `scaled_upper_triang_masked_softmax_fusion`."""

    def block_kernels(self, eager_training: bool) -> tuple[BlockKernel, ...]:
        """The kernels to use untimed. The compiler fuses these, and decoding is host-bound."""
        if self.fused_kernels is not None:
            return tuple(self.fused_kernels)
        return get_args(BlockKernel) if eager_training else ()
