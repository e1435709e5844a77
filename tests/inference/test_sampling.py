import pytest
import torch

from megatron.inference.decoding import Sampling

PROBABILITIES = torch.tensor([0.1, 0.4, 0.05, 0.25, 0.1, 0.1])
DRAWS = 40_000


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(), [0, 1, 0, 0, 0, 0]),
        (Sampling(temperature=1), PROBABILITIES),
        (Sampling(temperature=0.5), PROBABILITIES**2),
        (Sampling(temperature=1e-40), [0, 1, 0, 0, 0, 0]),
        (Sampling(top_k=2), [0, 0.4, 0, 0.25, 0, 0]),
        (Sampling(top_k=3), [0.1, 0.4, 0, 0.25, 0.1, 0.1]),  # ties stay
        (Sampling(top_k=99), PROBABILITIES),
        (Sampling(top_p=0.01), [0, 1, 0, 0, 0, 0]),
        (Sampling(top_p=0.5), [0, 0.4, 0, 0.25, 0, 0]),
        (Sampling(top_p=0.7), [0.1, 0.4, 0, 0.25, 0, 0]),
        (Sampling(top_p=1), PROBABILITIES),
        (Sampling(top_k=2, top_p=0.5), [0, 1, 0, 0, 0, 0]),  # the mass is that of the top k
        (Sampling(temperature=0.5, top_p=0.5), [0, 1, 0, 0, 0, 0]),  # and follows the temperature
    ],
    ids=str,
)
def test_draws_follow_the_distribution(sampling, weights, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # which draws for all rows at once
    chosen = sampling.choose(PROBABILITIES.log().expand(DRAWS, -1), torch.arange(DRAWS))
    shares = torch.bincount(chosen, minlength=len(PROBABILITIES)) / DRAWS
    expected = torch.as_tensor(weights) / sum(weights)
    assert torch.equal(shares > 0, expected > 0)
    torch.testing.assert_close(shares, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    "sampling", [Sampling(1), Sampling(1, top_k=20), Sampling(top_p=0.9), Sampling(2, 200, 0.99)]
)
def test_the_cpu_draws_what_an_accelerator_does(sampling, monkeypatch):
    logits = torch.randn(300, 500, generator=torch.Generator().manual_seed(0))
    logits = (logits * torch.linspace(0, 5, 300)[:, None]).round()  # from flat to peaked, with ties
    on_cpu = sampling.choose(logits, torch.arange(300))
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert torch.equal(sampling.choose(logits, torch.arange(300)), on_cpu)
