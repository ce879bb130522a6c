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
