import pytest

from megatron import mpu
from megatron.errors import UserError
from megatron.model.utils import SoftmaxFusionTypes, get_fusion_type
from megatron.neox_arguments import NeoXArgs
from tests.support.harness import run_ranks, write_config


def test_keys_read_and_write_as_attributes(tiny, tmp_path):
    overrides = {"scaled-masked-softmax-fusion": True, "make_vocab_size_divisible_by": 128}
    args = NeoXArgs.from_ymls([write_config(tmp_path / "a.yml", tiny)], overrides)
    assert (args.lr, args.optimizer["params"]["lr"], args.weight_decay) == (3e-3, 3e-3, 0.1)
    assert (args.seq_length, args.gradient_accumulation_steps, args.padded_vocab_size) == (
        16,
        4,
        384,
    )
    assert get_fusion_type(args) is SoftmaxFusionTypes.general
    args.scaled_upper_triang_masked_softmax_fusion = True
    args.train_batch_size = 4
    assert get_fusion_type(args) is SoftmaxFusionTypes.upper_triang
    assert args.gradient_accumulation_steps == 2
    with pytest.raises(UserError, match="Did you mean num_layers"):
        NeoXArgs.from_dict(tiny | {"num_layer": 1})


def _place(values):
    assert mpu.is_unitialized()
    NeoXArgs.from_dict(values).configure_distributed_args()
    ranks = (
        mpu.get_pipe_parallel_rank(),
        mpu.get_data_parallel_rank(),
        mpu.get_model_parallel_rank(),
    )
    return ranks, mpu.get_model_parallel_src_rank(), mpu.get_data_parallel_src_rank()


def test_ranks_are_laid_out_as_in_neox(tiny):
    places = run_ranks(8, _place, tiny | {"model_parallel_size": 2, "pipe_parallel_size": 2})
    for rank, ((stage, data, tensor), tensor_source, data_source) in enumerate(places):
        assert rank == (stage * 2 + data) * 2 + tensor
        assert (tensor_source, data_source) == ((stage * 2 + data) * 2, stage * 4 + tensor)
