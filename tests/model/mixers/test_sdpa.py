import pytest
import torch

from megatron.model.mixers.attention import sdpa


def test_the_compiler_s_mark_for_a_constant_is_the_one_that_we_set():
    marked = torch.compiler.assume_constant_result(lambda: None)
    assert vars(marked) == vars(sdpa._falls_back)


@pytest.mark.parametrize(("queries", "uses_onednn"), [(1, False), (1024, True)])
def test_only_short_attention_leaves_onednn_and_only_for_the_call(queries, uses_onednn):
    with pytest.raises(KeyError), sdpa.fastest_cpu_matmuls(torch.empty(1, 1, queries, 8)):
        assert torch.backends.mkldnn.enabled == uses_onednn
        raise KeyError
    assert torch.backends.mkldnn.enabled
