"""A mixture of experts from its written definition, a token at a time, in float64."""

import torch
import torch.nn.functional as F

FUNCTIONS = {"gelu": F.gelu, "swiglu": F.silu, "reglu": F.relu}


def sinkhorn(logits):
    cost = logits.detach().exp()
    tokens, experts = cost.shape
    v = 1 / (experts * cost.sum(0))
    for _ in range(3):
        u = (1 / tokens) / (cost @ v + 1e-8)
        old, v = v, (1 / experts) / (cost.T @ u + 1e-8)
        if (old - v).abs().mean() < 1e-4:
            break
    return u[:, None] * cost * v


def mixture(keys, x, router, w1, w2, labels, training):
    """The output, the weighted auxiliary losses summed over tokens, and each token's experts."""
    count, k, act = keys["moe_num_experts"], keys["moe_top_k"], FUNCTIONS[keys["activation"]]
    is_sinkhorn = keys["moe_router_type"] == "sinkhorn"
    logits = x @ router.T
    ranking = sinkhorn(logits) if is_sinkhorn and training else logits
    outputs, choices = [], []
    for token, z, ranks in zip(x, logits, ranking, strict=True):
        chosen = sorted(range(count), key=lambda expert: -ranks[expert].item())[:k]
        weights = (z.sigmoid() if is_sinkhorn and k == 1 else z.softmax(0))[chosen]
        if keys.get("moe_normalize_top_k"):
            weights = weights / weights.sum()
        total = 0
        for expert, weight in zip(chosen, weights, strict=True):
            inner = w1.chunk(count)[expert] @ token
            if keys.get("moe_gated_experts"):
                value, gate = inner.chunk(2)
                total = total + weight * ((value * act(gate)) @ w2.chunk(count)[expert])
            else:
                total = total + weight * (act(inner) @ w2.chunk(count)[expert])
        outputs.append(total)
        choices.append(chosen)

    loss = 0
    for sample, row in enumerate(labels.tolist()):
        scored = [sample * len(row) + place for place, label in enumerate(row) if label >= 0]
        picks = [expert for token in scored for expert in choices[token]]
        for token in scored:
            z = logits[token]
            balance = count * sum(z.softmax(0)[expert] for expert in picks) / len(picks)
            loss = loss + keys.get("moe_aux_loss_coeff", 0) * balance
            loss = loss + keys.get("moe_z_loss_coeff", 0) * z.exp().sum().log() ** 2
    return torch.stack(outputs), loss, choices
