"""Updates that are written by hand, with no optimizer."""

import json

import pytest

PROGRAM = """
    model = network()
    weights = list(model.parameters())
    state = [dict(m=0, v=0, own=p.detach().clone()) for p in weights]
    def backward(loss):
        model.zero_grad()
        loss.backward()
        return [p.grad for p in weights]
    grad = lambda loss: torch.autograd.grad(loss, weights)
    def adam(s, g, decay=0.9):
        s["m"], s["v"] = decay * s["m"] + (1 - decay) * g, 0.99 * s["v"] + 0.01 * g * g
        return 0.01 * s["m"] / (1 - decay**step) / ((s["v"] / (1 - 0.99**step)).sqrt() + 1e-8)
    for step, (x, y) in enumerate(batches(), 1):
        with torch.autocast("cpu", enabled={narrow}):
            loss = loss_of(model(x), y)
        gradients = {source}(loss)
        average(gradients)
        for i, (p, g, s) in enumerate(zip(weights, gradients, state)):
            {update}
"""
SGD, ADAM = "p.data -= 0.1 * g", "p.data -= adam(s, g)"


def program(update, source="backward", narrow=False):
    return PROGRAM.format(update=update, source=source, narrow=narrow)


CASES = {
    "from autograd.grad": (program(SGD), program(SGD, "grad"), 2, "rounding"),
    "Adam in bf16": (program(ADAM, narrow=True), program(ADAM, narrow=True), 2, "rounding"),
    "from a copy made earlier": (program(SGD), program("p.data.copy_(s['own'].sub_(0.1 * g))"), 1, "rounding"),
    "uphill": (program(SGD), program("p.data += 0.1 * g"), 1, "bug"),
    "one gradient doubled": (program(SGD, "grad"), program(f"{SGD} * (1 + (i == 3))", "grad"), 1, "bug"),
    "a longer Adam step in bf16": (program(ADAM, narrow=True), program(f"{ADAM} * 1.2", narrow=True), 2, "bug"),
    "another momentum": (program(ADAM), program("p.data -= adam(s, g, 0.5)"), 1, "inconclusive"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_change_of_each_weight_is_judged(bench, name):
    ref, test, ranks, answer = CASES[name]
    verdict = bench.check(ref, test, ranks=ranks)
    assert verdict["verdict"] == answer, verdict["summary"]
    assert all(finding["phase"] == "update" for finding in verdict["findings"][:1])
    assert "shardcheck check" not in json.dumps(verdict)
