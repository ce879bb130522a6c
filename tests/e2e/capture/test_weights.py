"""Weights that are no plain tensors of reals."""

import pytest

SPECTRAL = """
    class Spectral(nn.Module):
        def __init__(self):
            super().__init__()
            self.modes = nn.Parameter(torch.randn(9, dtype=torch.cfloat))
            self.mix = nn.Linear(9, 9, dtype=torch.cfloat)
        def forward(self, x):
            return torch.fft.irfft(self.mix(torch.fft.rfft(x) * self.modes.conj()))
    model = network().insert(2, Spectral())
    {}
    train(model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9))
"""
# The reference's gradient stays a conjugate view, which no collective takes.
RESOLVED = "model[2].modes.register_hook(lambda gradient: gradient.resolve_conj())"
HIDDEN = """
    from torch.testing._internal.two_tensor import TwoTensor
    class Gain(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(TwoTensor(torch.ones(16), torch.ones(16)))
        def forward(self, x):
            return x * First.apply(self.gain)
    class First(torch.autograd.Function):
        forward = staticmethod(lambda _, pair: pair.a.clone())
        backward = staticmethod(lambda _, gradient: TwoTensor(gradient, gradient.clone()))
    model = network().insert(2, Gain())
    train(model, torch.optim.SGD(model.parameters(), 0.01))
"""


def test_complex_weights_stay_in_lock_step(bench):
    verdict = bench.check(SPECTRAL.format(""), SPECTRAL.format(RESOLVED))
    assert verdict["verdict"] == "rounding", verdict["summary"]


@pytest.mark.parametrize("fault", ["gradient * 2", "gradient.conj()"])
def test_a_wrong_complex_gradient_is_a_bug(bench, fault):
    test = SPECTRAL.format(f"model[2].modes.register_hook(lambda gradient: {fault})")
    verdict = bench.check(SPECTRAL.format(""), test, ranks=1)
    assert (verdict["verdict"], verdict["findings"][0]["tensor"]) == ("bug", "2.modes")


def test_a_trained_weight_that_cannot_be_read_is_named(bench):
    verdict = bench.check(HIDDEN, HIDDEN, ranks=1)
    assert (verdict["verdict"], verdict["findings"][0]["tensor"]) == ("inconclusive", "2.gain")
    assert verdict["coverage"]["uncompared"] == ["2.gain"]
