"""The device mesh, collectives with gradients, and layers that are split over ranks."""

from megatron.mpu.cross_entropy import vocab_parallel_cross_entropy
from megatron.mpu.gradient_sink import deferred_weight_gradients
from megatron.mpu.layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from megatron.mpu.mesh import ALONE, Axis, Mesh, Replicas
from megatron.mpu.parameters import (
    ShardedModule,
    declared_parameters,
    declared_tensors,
    replicate,
    update_specs,
)
from megatron.mpu.sharding import Box, Init, ParamSpec, Piece, Region, Shard
from megatron.mpu.state import (
    destroy_model_parallel,
    divide,
    get_data_parallel_group,
    get_data_parallel_rank,
    get_data_parallel_src_rank,
    get_data_parallel_world_size,
    get_fp32_allreduce,
    get_io_parallel_group,
    get_mesh,
    get_model_parallel_group,
    get_model_parallel_rank,
    get_model_parallel_src_rank,
    get_model_parallel_world_size,
    get_pipe_parallel_group,
    get_pipe_parallel_rank,
    get_pipe_parallel_world_size,
    get_tensor_model_parallel_group,
    get_tensor_model_parallel_rank,
    get_tensor_model_parallel_world_size,
    get_topology,
    initialize_model_parallel,
    is_unitialized,
    model_parallel_is_initialized,
)
from megatron.mpu.tensor_parallel import TensorParallel
