"""Ways of training that are no plain forward, backward and step."""

import json

import pytest

from tests.e2e.diagnosis.test_sources import line_at
from tests.support.harness.run import SHARDCHECK

SMALL = """
def mlp(*widths):
    return nn.Sequential(nn.Linear(*widths[:2]), nn.LayerNorm(widths[1]), nn.Tanh(), nn.Linear(*widths[1:]))

model, data = mlp(6, 8, 4), torch.Generator().manual_seed(1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)

def rows(*shape):
    return torch.randn(8, *shape, generator=data).chunk(WORLD)[RANK]

def backward(loss):
    loss.backward()
    average(p.grad for p in model.parameters())

def run(step):
    for _ in range(4):
        step()
        optimizer.step()
        optimizer.zero_grad()
"""


def answers(report):
    kinds = [finding["kind"] for finding in report["findings"]]
    return report["verdict"], kinds, (report.get("after_alignment") or {}).get("verdict")


def check(bench, source, ref="", test="", ranks=2):
    """`ref` and `test` stand for the `{}` in the source."""
    return bench.check(SMALL + source.format(ref), SMALL + source.format(test), "--steps", "2", ranks=ranks)


def test_an_input_that_the_model_computed_does_not_spoil_the_twin(bench):
    source = """
def step():
    x = rows(2)
    with torch.no_grad():
        guess = model(F.pad(x, (0, 4)))
    backward(model(torch.cat([x, guess], 1)).square().mean())
run(step)
"""
    assert check(bench, source)["verdict"] == "rounding"


SHARPNESS = """
def step():
    x, kept = rows(6), [p.data.clone() for p in model.parameters()]
    backward(model(x).square().mean())
    for p in model.parameters():
        p.data.add_(p.grad / p.grad.norm(), alpha=0.05)
    optimizer.zero_grad()
    backward(model(x).square().mean())
    for p, values in zip(model.parameters(), kept{}):
        p.data.copy_(values)
run(step)
"""


@pytest.mark.parametrize(("test", "verdict"), [("", "rounding"), ("[:-1]", "bug")])
def test_weights_that_move_within_a_step_were_not_loaded(bench, test, verdict):
    assert check(bench, SHARPNESS, test=test)["verdict"] == verdict


def test_a_gradient_cache_meets_our_factor_once(bench):
    source = """
def step():
    x = rows(6)
    with torch.set_grad_enabled(not (cached := bool({}))):
        features = model(x)
    (features.requires_grad_() @ features.T).logsumexp(1).mean().backward()
    for chunk, gradient in zip(x.chunk(2), features.grad.chunk(2)) if cached else ():
        torch.dot(model(chunk).flatten(), gradient.flatten()).backward()
run(step)
"""
    assert check(bench, source, test="True", ranks=1)["verdict"] == "rounding"


def test_our_factor_on_an_inner_gradient_proves_no_bug(bench):
    source = """
def step():
    weights = dict(model.named_parameters())
    inner = torch.autograd.grad(model(rows(6)).square().mean(), list(weights.values()), {})
    adapted = dict(zip(weights, (w - g.detach() for w, g in zip(weights.values(), inner))))
    backward(torch.func.functional_call(model, adapted, rows(6)).square().mean())
run(step)
"""
    report = check(bench, source, "create_graph=True", ranks=1)
    assert report["verdict"] == "inconclusive"
    assert "torch.autograd.grad" in report["findings"][0]["what"]


DICE = """
def step():
    x, wanted = rows(6), rows(4) > 0
    scores = model(x).sigmoid()
    backward((1 - 2 * (scores * wanted).sum() / (scores.sum() + wanted.sum())){})
run(step)
"""


@pytest.mark.parametrize(
    ("test", "expected"),
    [
        ("", ("setup", ["batch_statistics"], "rounding")),
        (" * WORLD", ("bug", ["grad_wrong_divisor", "batch_statistics"], "bug")),
    ],
)
def test_a_loss_over_the_whole_batch_follows_the_layout(bench, test, expected):
    assert answers(check(bench, DICE, test=test)) == expected


STATISTIC = """
class Statistic(nn.Module):
    def forward(self, x):
        return {}
model.insert(3, Statistic())
run(lambda: backward(model(rows(6)).square().mean()))
"""
CUBED = "model[1].register_forward_hook(lambda *call: call[2] ** 3)"
OVER_FEATURES = STATISTIC.format("(x.T - x.T.mean(0)).T")


@pytest.mark.parametrize(
    ("source", "fault", "verdict"),
    [
        pytest.param(DICE.format(""), "", "setup", id="loss"),
        pytest.param(DICE.format(""), CUBED, "bug", id="before-loss"),
        pytest.param(STATISTIC.format("F.batch_norm(x, None, None, training=True)"), "", "setup", id="norm"),
        pytest.param(STATISTIC.format("x + x.std(0).mean()"), "", "setup", id="deviation"),
        pytest.param(STATISTIC.format("x - x.mean(0)"), CUBED, "bug", id="before-statistic"),
        pytest.param(OVER_FEATURES, CUBED.replace("[1]", "[-1]"), "bug", id="behind-another-axis"),
    ],
)
def test_a_stored_reference_excuses_pooling_and_nothing_before_it(bench, source, fault, verdict):
    ref = bench.launch(SMALL + source, "--steer")[0]
    command = " ".join(bench.command(SMALL + fault + source, 2))
    for words in (["check", "--ref", ref, "--test", command, "-o", "out"], ["compare", ref, "out/test"]):
        assert json.loads(bench.run([SHARDCHECK, *words, "--json"]).stdout)["verdict"] == verdict


def test_pooling_that_only_one_tower_notices(bench):
    source = """
model = nn.ModuleList([mlp(6, 8, 4), mlp(6, 8, 4)])
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model.forward = lambda x, y: model[0](x) @ model[1](y).T
run(lambda: backward(-model(rows(6), rows(6)).log_softmax(-1).diagonal().mean()))
"""
    assert answers(check(bench, source)) == ("setup", ["batch_statistics"], "rounding")


def test_a_count_of_a_ranks_own_labels_is_no_statistic(bench):
    source = """
def step():
    x, wanted = rows(6), rows(2) > 0
    scores = model(x).square()
    backward(scores[:, :2].mean() + (scores[:, 2:] * wanted).sum() / wanted.sum())
run(step)
"""
    assert check(bench, source)["verdict"] == "bug"


def test_a_sparse_gradient_that_is_never_cleared_is_named(bench):
    source = """
model = nn.Embedding(9, 4, sparse=True)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
{}
run(lambda: model(torch.randint(9, (8,))).square().mean().backward())
"""
    report = check(bench, source, test="optimizer.zero_grad = lambda: None", ranks=1)
    assert answers(report) == ("bug", ["accumulation_lost"], None)


def test_a_pass_that_backward_never_reaches_still_read_its_batch(bench):
    source = """
model = nn.ModuleList([nn.Embedding(9, 6), model])
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def step():
    first, second = (model[0](torch.randint(9, (8,))) for _ in range(2))
    model[1](first{} + second).square().mean().backward()
run(step)
"""
    assert check(bench, source, test=".detach()", ranks=1)["verdict"] == "bug"


def test_the_source_is_the_branch_that_ran(bench):
    source = """
class Gate(nn.Module):
    def forward(self, x):
        if bool({}):
            return x.sigmoid()
        return x.tanh()
model[2] = Gate()
run(lambda: backward(model(rows(6)).square().mean()))
"""
    finding = check(bench, source, test="True", ranks=1)["findings"][0]
    assert line_at(str(bench.folder / finding["source"])) == "return x.sigmoid()"
