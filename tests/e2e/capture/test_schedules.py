"""Programs whose optimizers take turns, or whose backward is more than one plain call."""

import pytest

GAME = """
G = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 16))
D = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1))
for_g, for_d = (torch.optim.Adam(model.parameters(), 1e-3) for model in (G, D))

def take_step(optimizer, loss):
    loss.backward()
    average(p.grad for p in optimizer.param_groups[0]["params"])
    optimizer.step()
    optimizer.zero_grad()

for step in range(1, 31):
    real, noise = (torch.randn(32, width).chunk(WORLD)[RANK] for width in (16, 8))
    if {clears}:
        for_d.zero_grad()
    with torch.autocast("cpu", torch.bfloat16):
        loss = F.softplus(-D(real).float()).mean() + F.softplus(D(G(noise).detach()).float()).mean()
    take_step(for_d, loss)
    if step % {period} == 0:
        with torch.autocast("cpu", torch.bfloat16):
            loss = F.softplus({sign} * D(G(noise)).float()).mean()
        take_step(for_g, loss)
"""


def game(period, sign=-1, clears=True):
    return GAME.format(period=period, sign=sign, clears=clears)


@pytest.mark.parametrize(("sign", "answer"), [(-1, "rounding"), (1, "bug")])
def test_the_steps_go_on_until_a_late_optimizer_has_stepped(bench, sign, answer):
    verdict = bench.check(game(5), game(5, sign))
    assert verdict["verdict"] == answer, verdict["summary"]


def test_a_gradient_that_leaks_into_the_other_optimizer_is_placed_in_the_gradients(bench):
    verdict = bench.check(game(1), game(1, clears=False), ranks=1)
    assert (verdict["verdict"], verdict["findings"][0]["phase"]) == ("bug", "grad"), verdict["summary"]


def test_an_optimizer_that_never_steps_is_not_rounding(bench):
    verdict = bench.check(game(5), game(5, sign=1), "--steps", "3", ranks=1)
    assert verdict["verdict"] == "inconclusive"
    assert "never stepped" in verdict["summary"]


LAYER_BY_LAYER = """
class Attach(torch.autograd.Function):
    @staticmethod
    def forward(context, x, extra):
        return x

    @staticmethod
    def backward(context, gradient):
        return gradient, torch.tensor(0.1)

def run(root, seed):
    torch.autograd.Variable._execution_engine.run_backward((root,), (seed,), False, False, (), True, True)

model = network()
model[1].register_forward_hook(lambda _, given, output: Attach.apply(output, output.square().mean()))
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
for x, y in batches():
    if {direct}:
        lower = model[1](model[0](x))
        upper = lower.detach().requires_grad_()
        loss = loss_of(model[3](model[2](upper)), y) * {factor}
        run(loss, torch.ones_like(loss))
        run(lower, upper.grad)
    else:
        loss_of(model(x), y).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.parametrize(("factor", "answer"), [(1, "rounding"), (2, "bug")])
def test_backward_may_go_straight_to_the_engine(bench, factor, answer):
    ref, test = LAYER_BY_LAYER.format(direct=False, factor=1), LAYER_BY_LAYER.format(direct=True, factor=factor)
    verdict = bench.check(ref, test, ranks=1)
    assert verdict["verdict"] == answer, verdict["summary"]


IN_PARTS = """
def head_loss(hidden, y):
    return loss_of(model[3](hidden), y)

def in_halves(hidden, y):
    parts = [part.detach().requires_grad_() for part in hidden.chunk(2)]
    with torch.enable_grad():
        losses = [head_loss(part, labels) / 2 for part, labels in zip(parts, y.chunk(2))]
    for loss in losses:
        loss.backward()
    return sum(losses).detach(), torch.cat([part.grad for part in parts]) * {factor}

class HandOn(torch.autograd.Function):
    @staticmethod
    def forward(context, hidden, find):
        total, context.gradient = find()
        return total.clone()

    @staticmethod
    def backward(context, seed):
        return context.gradient * seed, None

model = network()
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
for x, y in batches():
    hidden = model[2](model[1](model[0](x)))
    if "{form}" == "chunked":
        found = in_halves(hidden, y)
        HandOn.apply(hidden, lambda: found).backward()
    elif "{form}" == "tiled":
        HandOn.apply(hidden, lambda: in_halves(hidden, y)).backward()
    else:
        head_loss(hidden, y).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.parametrize("form", ["chunked", "tiled"])
@pytest.mark.parametrize(("factor", "answer"), [(1, "rounding"), (2, "bug")])
def test_a_loss_may_run_backward_in_parts(bench, form, factor, answer):
    verdict = bench.check(IN_PARTS.format(form="plain", factor=1), IN_PARTS.format(form=form, factor=factor), ranks=1)
    assert verdict["verdict"] == answer, verdict["summary"]
