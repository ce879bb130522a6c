"""What rightly differs between layouts is a set-up difference, and hides no bug."""

import pytest

PROGRAM = """
import random
import numpy

numpy.random.seed(RANK)
random.seed(RANK)
stream = numpy.random.default_rng(RANK)

class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.spread, self.norm = nn.Linear(16, 16), nn.BatchNorm1d(6) if "norm" in {noise!r} else None

    def forward(self, x):
        return {noise}

model = network()
model.insert(2, Noisy())
train(model, forward=lambda x: model(x) * {factor})
"""
NOISES = {
    "numpy": "x + self.spread(x) * numpy.random.rand() * stream.normal() * random.random()",
    "torch": "torch.distributions.Normal(x, self.spread(x).exp()).rsample() * (torch.rand(len(x), 1, 1) < 0.9)",
    "batch-norm": "self.norm(self.spread(x))",
}


@pytest.mark.parametrize("kind", NOISES)
@pytest.mark.parametrize(("factor", "answers"), [(1, ("setup", "rounding")), (1.01, ("bug", "bug"))])
def test_a_pinned_rerun_takes_it_out(bench, kind, factor, answers):
    verdict = bench.check(*(PROGRAM.format(noise=NOISES[kind], factor=scale) for scale in (1, factor)))
    assert (verdict["verdict"], verdict["after_alignment"]["verdict"]) == answers, verdict["after_alignment"]["summary"]


def test_equal_draws_excuse_nothing(bench):
    verdict = bench.check(*(PROGRAM.format(noise=NOISES["numpy"], factor=scale) for scale in (1, 1.01)), ranks=1)
    assert (verdict["verdict"], verdict["after_alignment"]) == ("bug", None), verdict["summary"]


PADDED = """
class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = network()

    def forward(self, {arguments}):
        return loss_of(self.inner({inputs}), {labels})

model = Wrapper()
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
for step in range(4):
    rows = torch.randint(33, (8 // WORLD, {width}), generator=torch.Generator().manual_seed(step + 9 * RANK))
    (model({given}) * {factor}).backward()
    average(p.grad for p in model.parameters())
    optimizer.step()
    optimizer.zero_grad()
"""
PLAIN = {"arguments": "x, y", "inputs": "x", "labels": "y", "given": "rows.clone(), rows.flip(1)"}
NESTED = {"arguments": "pair", "inputs": "pair[0]", "labels": "pair[1]", "given": "(rows.clone(), rows.flip(1))"}


@pytest.mark.parametrize(("width", "form"), [("5 + step + 2 * RANK", PLAIN), ("7", NESTED)], ids=["padded", "renamed"])
@pytest.mark.parametrize(("factor", "answer"), [(1, "rounding"), (2, "bug")])
def test_batches_are_pinned_across_widths_and_names(bench, width, form, factor, answer):
    ref, test = PADDED.format(width=width, factor=1, **PLAIN), PADDED.format(width=width, factor=factor, **form)
    verdict = bench.check(ref, test)
    assert verdict["findings"][-1]["kind"] == "data_order"
    behind = verdict["after_alignment"]
    assert behind["verdict"] == answer, behind["summary"]


COUNTED_FIRST = """
model = network()
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
for x, y in batches():
    x, y = (x + {shift}) % 33, y.masked_fill(y < {masked}, -100)
    count = (y >= 0).sum()
    (F.cross_entropy(model(x).flatten(0, 1), y.flatten(), reduction="sum") / count).backward()
    print(nn.utils.clip_grad_norm_(model.parameters(), 0.7))
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_count_from_before_the_pinning_may_keep_the_clip_idle_in_one_run(bench):
    ref, test = COUNTED_FIRST.format(shift=0, masked=16), COUNTED_FIRST.format(shift=1, masked=1)
    verdict = bench.check(ref, test, ranks=1)
    assert (verdict["verdict"], verdict["after_alignment"]["verdict"]) == ("setup", "rounding"), verdict["summary"]
