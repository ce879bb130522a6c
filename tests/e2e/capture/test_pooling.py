"""What a graph says of a loss or a model, against the derivative of one row's gradient by the other rows."""

import pytest
import torch
from torch import nn

from shardcheck.pytorch.observe.pooling import pooled_inside, pools_rows

LOSSES = """
F.cross_entropy(a, labels, label_smoothing=0.1, weight=torch.rand(5))
F.mse_loss(a, b) + F.l1_loss(a, b) / 4 + F.binary_cross_entropy_with_logits(a, mask.float())
F.kl_div(a.log_softmax(-1), b.softmax(-1), reduction="batchmean")
(a.logsumexp(-1).square() * mask[:, 0]).sum() / mask.sum()
torch.stack([a[mask].square().mean(), b.abs().mean()]).mean() * scale.exp()
-F.logsigmoid((a - b).gather(1, labels[:, None])).mean()
(1 - F.cosine_similarity(a, b)).mean() + F.triplet_margin_loss(a, b, -a)
(1 - 2 * (a.sigmoid() * mask).sum(1) / (a.sigmoid().sum(1) + 1)).mean()
(a.softmax(-1).mean(0)[None] * mask[:2]).sum()
F.cross_entropy(F.linear(a, one.weight.t()), labels) + one.weight.square().sum().sqrt()
1 - 2 * (a.sigmoid() * mask).sum() / (a.sigmoid().sum() + mask.sum())
(1 - (a.softmax(1) * mask).sum((0,)) / (a.softmax(1).sum((0,)) + 1)).mean()
F.cross_entropy(scale.exp() * F.normalize(a) @ F.normalize(b).T, torch.arange(6))
F.cross_entropy(torch.einsum("ik,jk->ij", a, b), torch.arange(6))
F.cross_entropy(F.cosine_similarity(a[:, None], b[None], dim=-1), torch.arange(6))
F.relu(9 - torch.cdist(a, b, compute_mode="use_mm_for_euclid_dist")).mean()
F.softplus(a[:, :1] - a[:, :1].T).mean()
F.mse_loss(a, b).sqrt()
F.cross_entropy(a, labels) - b.std(0).mean()
(a[:, 0] - a[:, 0].logcumsumexp(0)).mean()
""".strip().splitlines()


@pytest.mark.parametrize("formula", LOSSES)
def test_the_graph_tells_what_a_second_derivative_does(formula):
    torch.manual_seed(0)
    one, other, scale = nn.Linear(7, 5), nn.Linear(7, 5, bias=False), nn.Parameter(torch.zeros(()))
    a, b = one(torch.randn(6, 7)), other(torch.randn(6, 7))
    given = {
        "a": a,
        "b": b,
        "one": one,
        "scale": scale,
        "labels": torch.randint(5, (6,)),
        "mask": torch.randn(6, 5) > 0,
    }
    loss = eval(formula, {"torch": torch, "F": nn.functional} | given)
    first_row = torch.autograd.grad(loss + 0 * (a * b).sum(), (a, b), create_graph=True)
    by_others = torch.autograd.grad(sum((rows[0] * torch.randn(5)).sum() for rows in first_row), (a, b))
    assert pools_rows(loss) == any(bool(rows[1:].any()) for rows in by_others)


LAYERS = """
F.layer_norm(x, (5,)) + x.softmax(-1) + x / x.norm(dim=1, keepdim=True)
F.batch_norm(x, torch.zeros(5), torch.ones(5))
x / first.weight.norm() + first.weight.mean(0)[:5]
F.batch_norm(x, None, None, training=True)
(x - x.mean(-2)) / x.var(-2).sqrt()
x + x.std(0).mean()
x / x.abs().sum()
x.softmax(0)
""".strip().splitlines()


@pytest.mark.parametrize("formula", LAYERS)
def test_the_graph_tells_whether_a_layer_reads_other_rows(formula):
    torch.manual_seed(0)
    first, last = nn.Linear(7, 5), nn.Linear(5, 3)
    x = first(torch.randn(6, 7))
    y = last(eval(formula, {"torch": torch, "F": nn.functional, "x": x, "first": first}))
    assert (len(x) in pooled_inside([y.square().mean()])) == torch.autograd.grad(y[0].sum(), x)[0][1:].any()
