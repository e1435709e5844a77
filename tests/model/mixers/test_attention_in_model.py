import weakref

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from megatron.config import Config
from megatron.model import Context, Transformer
from megatron.model.mixers.attention.masked import masks_without_documents
from megatron.mpu import Mesh

TOKENS = torch.randint(50, (2, 40), generator=torch.Generator().manual_seed(0))


def build(pos_emb, **others):
    settings = {
        "num_layers": 6,
        "hidden_size": 16,
        "num_attention_heads": 4,
        "num_kv_heads": 2,
        "seq_length": 32,
        "max_position_embeddings": 64,
        "pos_emb": pos_emb,
        "attention_config": [[["global", "sparse_variable"], "all"]],
        "sparsity_config": {"block": 2, "num_random_blocks": 2},
    }
    with torch.device("meta"):
        model = Transformer(Config.from_values(settings | others), 50, Mesh())
    torch.manual_seed(0)
    for parameter in model.to_empty(device="cpu").parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return model


@pytest.mark.parametrize(("pos_emb", "window"), [("rotary", None), ("alibi", 9), ("rpe", 20)])
@torch.no_grad()
def test_decoding_past_the_training_length_equals_a_full_pass(pos_emb, window):
    model = build(pos_emb, sliding_window_width=window).eval()
    expected = model(TOKENS)
    model.inference_mode()
    model(TOKENS[:, :29])
    for at in range(29, 40):
        token = TOKENS[:, at : at + 1]
        logits = model(token, context=Context(token, positions=torch.tensor([[at]])))
        torch.testing.assert_close(logits[:, 0], expected[:, at], rtol=1e-4, atol=1e-4)


def test_a_longer_max_position_embeddings_keeps_the_function():
    logits = [build("alibi", max_position_embeddings=n)(TOKENS[:, :32]) for n in (32, 64)]
    torch.testing.assert_close(*logits)


def test_grouped_heads_keep_no_unrotated_queries_for_the_backward_pass():
    model, kept, projections = build("rotary", attention_config=None), [], []
    projection = model.blocks[0].attention.query_key_value
    projection.register_forward_hook(lambda *call: projections.append(call[2]))
    with torch.autograd.graph.saved_tensors_hooks(kept.append, id):
        model(TOKENS)
    assert projections[0].data_ptr() not in {x.untyped_storage().data_ptr() for x in kept}


def test_evaluation_at_other_lengths_frees_nothing_that_a_recorded_step_reads():
    model = build("alibi")
    model(TOKENS)
    mask = model.blocks[0].attention.core.masked.mask
    handle = weakref.ref(masks_without_documents(40, TOKENS.device, None).under(mask).handle)
    for length in (5, 6, 7):
        model.eval()(TOKENS[:, :length])
    assert handle() is not None


def test_blocks_share_a_compilation_and_recompute_their_dropout():
    def gradients(model):
        model(TOKENS).square().mean().backward()
        return [parameter.grad for parameter in model.parameters()]

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    model = build("rpe", attention_dropout=0.2, checkpoint_activations=True)
    for block in model.blocks:
        block.compute = torch.compile(block.compute, fullgraph=True, backend=counter)
    torch.testing.assert_close(gradients(model), gradients(build("rpe", attention_dropout=0.2)))
    assert counter.frame_count == 1
