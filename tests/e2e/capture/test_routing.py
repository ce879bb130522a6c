"""A router with many experts in bf16, where most tokens have a near tie."""

import pytest

MIXTURE = """
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.experts = nn.Linear(16, 128, bias=False), nn.Embedding(128, 16)
            self.selection_bias = ({bias} * torch.randn(128, generator=torch.Generator().manual_seed(2))).tolist()

        def forward(self, x):
            scores = self.gate(x).float(){squash}
            chosen = (scores + torch.tensor(self.selection_bias) * {biased}).topk(8, sorted={sorted}).indices
            return x + (self.experts(chosen) * scores.gather(-1, chosen)[..., None]).mean(-2)

    class Halves(nn.Linear):
        def forward(self, x):
            if not {halves}:
                return super().forward(x)
            return F.linear(x[..., :8], self.weight[:, :8]) + F.linear(x[..., 8:], self.weight[:, 8:], self.bias)

    model = nn.Sequential(nn.Embedding(33, 16), Halves(16, 16), Mixture(), nn.Linear(16, 33))
    inputs = torch.randint(33, (8, 33))
    model[0].register_forward_hook(lambda module, _, x: x + torch.arange(32 * 16).view(32, 16).sin())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(3):
        with torch.autocast("cpu"):
            logits = model(inputs[:, :-1])
        loss_of(logits, inputs[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def check(bench, biased, **both):
    ref, test = MIXTURE.format(biased=1, halves=False, **both), MIXTURE.format(biased=biased, halves=True, **both)
    return bench.check(ref, test, "--steps", "1", "--no-pin", ranks=1)


@pytest.mark.parametrize(("squash", "bias"), [("", 0.03), (".sigmoid()", 0.01)])
def test_a_dropped_selection_bias_is_no_near_tie(bench, squash, bias):
    assert check(bench, biased=0, squash=squash, bias=bias, sorted=True)["verdict"] == "bug"


@pytest.mark.parametrize("squash", ["", ".softmax(-1)"])
def test_choices_that_rounding_tipped_are_replayed_and_reported(bench, squash):
    report = check(bench, biased=1, squash=squash, bias=0.001, sorted=False)
    assert report["verdict"] == "rounding"
    assert "choices of experts" in str(report["notes"])
