"""The tensor groups of neuronx-distributed 0.18, made as it makes them."""

import torch.distributed as dist

from megatron.runtime.trainium import host

_groups = []


def initialize_model_parallel(
    tensor_model_parallel_size=1,
    pipeline_model_parallel_size=1,
    context_parallel_size=1,
    expert_model_parallel_size=1,
    skip_collective_init=False,
    lnc_size=1,
    mesh_only=False,
):
    assert skip_collective_init or dist.get_backend() == "xla", "gloo cannot sum an XLA tensor"
    size, world, family = (
        tensor_model_parallel_size,
        dist.get_world_size(),
        host.instance_type()[:4],
    )
    if (family, size) == ("trn1", 4):
        per_host, groups = 32, [range(first, 32, 8) for first in range(8)]
    elif (family, lnc_size, size) == ("trn2", 2, 32):
        per_host, groups = 64, [[*range(16), *range(48, 64)], range(16, 48)]
    else:
        per_host, groups = size, [range(size)]
    mesh = [[start + at for at in group] for start in range(0, world, per_host) for group in groups]
    if not mesh_only:
        own = next(group for group in mesh if dist.get_rank() in group)
        # Only this rank's group is made, so on gloo those of other ranks would clash with it.
        group = dist.new_group(own, pg_options={"xla_pg_options": {"mesh": mesh}})
        assert dist.get_backend(group) == "xla"
        _groups[:] = mesh


def destroy_model_parallel():
    _groups.clear()


def model_parallel_is_initialized():
    return bool(_groups)


def get_tensor_model_parallel_replica_groups():
    assert _groups, "intra_layer_model parallel group is not initialized"
    return _groups
