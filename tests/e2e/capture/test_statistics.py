"""Statistics of the batch are a set-up difference that hides no bug; noise that ranks share is a finding."""

import re

import pytest

MIXTURE = """
class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(16, 4), nn.Parameter(torch.randn(4, 16, 16) / 4)

    def forward(self, x):
        scores = self.router(x.flatten(0, 1)).softmax(-1)
        weights, chosen = scores.topk(2)
        counts = torch.bincount(chosen.flatten(), minlength=4)
        self.balance = {balance}
        mixed = torch.einsum("tk,ti,tkij->tj", weights, x.flatten(0, 1), self.experts[chosen])
        return x + mixed.view_as(x)

def everyones(counts):
    shares = counts / counts.sum()
    average([shares])
    return shares

model = network()
model.insert(2, Mixture())
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
for x, y in batches():
    (loss_of(model(x), y) + {weight} * model[2].balance).backward()
    average(p.grad for p in model.parameters())
    optimizer.step()
    optimizer.zero_grad()
"""
BALANCES = {
    "switch": "(F.one_hot(chosen, 4).float().mean(0) * scores.mean(0)).sum()",
    "counts": "torch.sum(scores.sum(dim=0) * counts) / len(scores) ** 2",
    "importance": "(lambda sums: sums.var() / sums.mean() ** 2)(scores.sum(0))",
}


def answers(verdict):
    return verdict["verdict"], (verdict["after_alignment"] or {}).get("verdict")


@pytest.mark.parametrize(
    ("form", "weight", "expected"),
    [*((form, 0.1, ("setup", "rounding")) for form in BALANCES), ("switch", 0.2, ("bug", "bug"))],
)
def test_a_balance_loss_on_each_ranks_tokens(bench, form, weight, expected):
    verdict = bench.check(*(MIXTURE.format(balance=BALANCES[form], weight=one) for one in (0.1, weight)))
    assert answers(verdict) == expected, verdict["summary"]
    assert verdict["findings"][-1]["kind"] == "batch_statistics"


@pytest.mark.parametrize(("weight", "answer"), [(0.1, "rounding"), (0.2, "bug")])
def test_loads_over_all_ranks_excuse_nothing(bench, weight, answer):
    balance = "(everyones(counts) * scores.mean(0)).sum()"
    verdict = bench.check(*(MIXTURE.format(balance=balance, weight=one) for one in (0.1, weight)))
    assert answers(verdict) == (answer, None), verdict["summary"]


NORMED = """
model = network()
model.insert(2, nn.BatchNorm1d(6))
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
for x, y in batches():
    for part, labels in zip(x.chunk({parts}), y.chunk({parts})):
        loss = loss_of(model(part), labels)
        print(loss.item(), flush=True)
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_doubled_loss_behind_a_batch_norm(bench):
    verdict = bench.check(NORMED.format(parts=1), NORMED.format(parts=2), "--no-thorough", ranks=1)
    assert [finding["kind"] for finding in verdict["findings"]] == ["loss_not_divided", "batch_statistics"]
    assert verdict["findings"][0]["factor"] == pytest.approx(2)

    own = [[float(loss) for loss in bench.plain(NORMED.format(parts=parts)).split()[:parts]] for parts in (1, 2)]
    logged = (bench.folder / "out" / "test.log").read_text().split()[:2]
    assert [float(loss) for loss in logged] == own[1]
    (told,) = (fact["text"] for fact in verdict["facts"] if fact["label"] == "loss")
    assert [float(loss) for loss in re.findall(r"[\d.]+", told)[:2]] == pytest.approx([sum(own[1]), own[0][0]])


DENOISING = """
model = nn.Sequential(nn.Linear(7, 32), nn.Tanh(), nn.Linear(32, 7))
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
torch.manual_seed({seed})
for rows in torch.randn(4, 8, 7, generator=torch.Generator().manual_seed(1)):
    clean = rows.chunk(WORLD)[RANK]
    noise = torch.randn({shape}).expand_as(clean)
    F.mse_loss(model(clean + noise), noise).backward()
    average(p.grad for p in model.parameters())
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.parametrize(
    ("seed", "shape", "expected"),
    [
        ("5", "clean.shape", ("bug", None)),
        ("5 + RANK", "clean.shape", ("setup", "rounding")),
        ("5", 7, ("rounding", None)),
    ],
    ids=["shared", "own", "one-for-the-step"],
)
def test_noise_for_each_sample_must_differ_between_ranks(bench, seed, shape, expected):
    verdict = bench.check(*[DENOISING.format(seed=seed, shape=shape)] * 2)
    assert answers(verdict) == expected, verdict["summary"]
    assert ("noise_repeats" in [finding["kind"] for finding in verdict["findings"]]) == (expected[0] == "bug")


@pytest.mark.parametrize("own", [False, True])
def test_shared_masks_are_told_and_are_no_bug(bench, own):
    verdict = bench.check(*[f"model = network(0.1)\ntorch.manual_seed({own} * RANK)\ntrain(model)"] * 2)
    assert answers(verdict) == ("setup", "rounding")
    assert ("noise_repeats" in [finding["kind"] for finding in verdict["findings"]]) != own
