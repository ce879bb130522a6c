"""How sharp a verdict is, and what happens where the types are narrow or differ."""

import json

from tests.e2e.capture.conftest import SHARDCHECK

NARROW = "model = network().bfloat16()\n{}\ntrain(model)"
SCALED = "dict(model.named_parameters())['{}'].register_hook(lambda gradient: gradient * {})"


def fact(verdict, label):
    (text,) = (line["text"] for line in verdict["facts"] if line["label"] == label)
    return text


def compare(bench, *flags):
    done = bench.run([SHARDCHECK, "compare", "out", "out/test", "--json", *flags])
    return done.returncode, json.loads(done.stdout)


def test_the_resolution_is_what_would_have_been_found(bench):
    healthy = bench.check(NARROW.format(""), NARROW.format(""), ranks=1)
    resolution = healthy["resolution"]
    assert healthy["verdict"] == "rounding" and 2**-8 < resolution["median"] <= resolution["worst"] < 0.2
    assert f"`{resolution['tensor']}`" in fact(healthy, "resolution")

    assert compare(bench, "--resolution", str(resolution["worst"] * 1.01))[0] == 0
    code, verdict = compare(bench, "--resolution", str(resolution["worst"] * 0.99))
    first = verdict["findings"][0]
    assert (code, first["kind"], first["tensor"]) == (4, "wide_limits", resolution["tensor"])
    code, verdict = compare(bench, "--resolution", "2")
    assert code == 2 and "0.02" in verdict["failure"]["hint"]

    fault = SCALED.format(resolution["tensor"], 1 + 1.2 * (resolution["factor"] - 1))
    first = bench.check(NARROW.format(""), NARROW.format(fault), ranks=1)["findings"][0]
    assert (first["class"], first["tensor"]) == ("bug", resolution["tensor"])


# Each layer magnifies the rounding of those before it.
NOISY = """
    model = nn.Sequential(nn.Embedding(33, 32), *(nn.Linear(32, 32) for _ in range(6)), nn.Linear(32, 33))
    for layer in model[1:-1]:
        nn.init.normal_(layer.weight, std=0.4)
        layer.register_forward_hook(lambda module, args, out: out.tanh())
    {}
    train(model.bfloat16())
"""


def test_agreement_within_wide_limits_is_no_answer(bench):
    bench.check(NOISY.format(""), NOISY.format(""), ranks=1)
    code, verdict = compare(bench)
    assert (code, [finding["kind"] for finding in verdict["findings"]]) == (4, ["wide_limits"])
    assert verdict["resolution"]["median"] > 0.1 and "--in-fp32" in verdict["next"]


# The bias's gradient is a long sum, which the test keeps in bf16 as some kernels do.
LONG_SUM = """
    class AddBias(torch.autograd.Function):
        @staticmethod
        def forward(context, x, bias):
            return x + bias

        @staticmethod
        def backward(context, gradient):
            return gradient, sum(gradient.flatten(0, 1).to(torch.{})).bfloat16()

    model = network().bfloat16()
    head = model[-1]
    head.forward = lambda x: AddBias.apply(F.linear(x, head.weight), head.bias)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for rows in torch.randint(33, (3, 8, 33)):
        loss_of(model(rows[:, :-1]), rows[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def test_a_twin_of_the_test_never_widens_a_limit_silently(bench):
    verdict = bench.check(LONG_SUM.format("float32"), LONG_SUM.format("bfloat16"), ranks=1)
    assert verdict["verdict"] == "rounding", verdict["summary"]
    assert any("a twin of the test widened the limits, that of `3.bias`" in note for note in verdict["notes"])
