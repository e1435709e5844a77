"""`megatron.model.utils`, on our model and on a user's own layers."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from megatron import mpu
from megatron.model.utils import (
    Lambda,
    SequentialWrapper,
    get_params_for_weight_decay_optimization,
    mark_norms_for_sequence_parallel_grad_sync,
    recursive_setattr,
)
from tests.model.test_variants import build
from tests.support.harness import run_ranks


def test_norms_and_biases_do_not_decay():
    _, model = build({"use_qk_layernorm": True, "norm": "rmsnorm"})
    names = {id(parameter): shard.name for shard, parameter in model.parameters.items()}
    decayed, exempt = get_params_for_weight_decay_optimization(
        model.module, SimpleNamespace(weight_decay=0.1)
    )
    expected = {name for name in names.values() if "norm" in name or name.endswith("bias")}
    assert {names[id(parameter)] for parameter in exempt["params"]} == expected
    assert {names[id(parameter)] for parameter in decayed["params"]} == set(
        names.values()
    ) - expected
    assert (decayed["name"], exempt["weight_decay"]) == ("weight_decay_params", 0)
    [only] = get_params_for_weight_decay_optimization(model.module, SimpleNamespace(weight_decay=0))
    assert (only["name"], len(only["params"])) == ("no_weight_decay_params", len(names))


def test_a_wrapper_of_a_users_own_layers():
    recomputed = []

    def checkpoint(run, *inputs):
        recomputed.append(inputs[0].shape)
        return run(*inputs)

    layers = [
        Lambda(lambda pair: pair[0][..., None] * pair[1].sum()),
        *(nn.Linear(n, n + 1) for n in (1, 2, 3)),
    ]
    wrapper = SequentialWrapper(layers, 2, checkpoint, parent_class_name="Linear")
    wrapper.set_batch_fn(lambda batch: (batch["x"], batch["mask"]))
    batch = {"x": torch.randn(2, 8), "mask": torch.ones(1, 1, 8, 8)}
    output, moe_losses = wrapper(batch, curriculum_seqlen=4, return_moe_losses=True)
    assert torch.equal(output, nn.Sequential(*layers[1:])(batch["x"][:, :4, None] * 16))
    assert (recomputed, moe_losses) == ([(2, 4, 1), (2, 4, 3)], [])
    wrapper.inference_mode()
    assert (wrapper(batch).shape, len(recomputed)) == ((2, 8, 4), 2)


def test_modes_and_the_cache():
    module = build({})[1].module
    attention, tokens = module.blocks[1].attention, torch.arange(6).view(2, 3)
    module.inference_mode()
    assert module((tokens, None, None)).shape == (2, 3, 51)
    assert attention.layer_past is not None
    module.clear_cache()
    assert (attention.layer_past, attention.use_cache) == (None, True)
    module.train_mode()
    assert (attention.use_cache, attention.training) == (False, True)


def test_recursive_setattr_sets_only_what_is_there():
    layers = [nn.Sequential(nn.LayerNorm(2), nn.ReLU()), nn.BatchNorm1d(2)]
    recursive_setattr(layers, "eps", 0.5, assert_type=float, type_filter=nn.LayerNorm)
    assert (layers[0][0].eps, hasattr(layers[0][1], "eps"), layers[1].eps) == (0.5, False, 1e-5)
    with pytest.raises(TypeError, match="eps must be of type float"):
        recursive_setattr(layers, "eps", "1", assert_type=float)


def _bias_gradient():
    mpu.initialize_model_parallel(2)
    norm = nn.LayerNorm(3)
    mark_norms_for_sequence_parallel_grad_sync(norm, SimpleNamespace(sequence_parallel=True))
    norm(torch.randn(1 + mpu.get_model_parallel_rank(), 3)).sum().backward()
    return norm.bias.grad.tolist()


def test_a_users_norm_sums_its_gradient_over_the_tensor_ranks():
    assert run_ranks(2, _bias_gradient) == [[3, 3, 3]] * 2
