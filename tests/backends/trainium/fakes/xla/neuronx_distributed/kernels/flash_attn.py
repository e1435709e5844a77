"""AWS's flash attention: its signature, layout and limits, in plain operators."""

import torch

from tests.backends.trainium.stand_in import note


def nki_flash_attn_func(
    q,
    k,
    v,
    lnc=1,
    dropout_p=0.0,
    softmax_scale=None,
    causal=True,
    mixed_precision=True,
    seed=None,
    hardware_type=None,
    transpose_nki_inputs=True,
):
    if transpose_nki_inputs:
        q, k, v = q.mT, k.mT, v.mT
    _, heads, length, width = q.shape
    if length % 2048:
        raise NotImplementedError("Only support sequence as multiples of 2K")
    assert q.shape == k.shape == v.shape and heads % lnc == 0 and width <= 128 and not dropout_p
    note(flash=lnc)
    scores = q.float() @ k.float().mT * (softmax_scale or width**-0.5)
    if causal:
        places = torch.arange(length, device=q.device)
        scores = scores.masked_fill(places[:, None] < places, -torch.inf)
    return (scores.softmax(-1) @ v.float()).to(q.dtype)
