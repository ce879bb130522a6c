"""Weights that the runs hold in other shapes, and start from other values."""

import json
import random

import pytest
import torch

import shardcheck
from tests.e2e.capture.conftest import SHARDCHECK, Bench

EXPERTS = """
    torch.manual_seed(SEED % 2)
    OWN = range(4 // WORLD * RANK, 4 // WORLD * (RANK + 1))

    def drawn(*shape):  # each expert as one rank would draw it, whatever holds it
        return torch.randn(4, *shape)[OWN.start : OWN.stop] / 4

    class Modules(nn.ModuleList):
        def __init__(self, gate, up, down):
            with torch.random.fork_rng([], enabled=SEED == 0):  # else what follows gets a shifted stream
                super().__init__(
                    nn.ModuleDict(dict(w1=nn.Linear(16, 24), w2=nn.Linear(24, 16), w3=nn.Linear(16, 24))) for _ in OWN
                )
            for own, *weights in zip(self, gate, down, up):
                for layer, weight in zip(own.values(), weights):
                    layer.weight.data, layer.bias.data = weight.clone(), 0 * layer.bias.data
        def forward(self, x):
            return torch.stack([own.w2(F.silu(own.w1(x)) * own.w3(x)) for own in self])

    class Stacked(nn.Module):
        def __init__(self, gate, up, down):
            super().__init__()
            self.gate_up = nn.Parameter(torch.cat([gate, up], 1))
            self.gate_up_bias = nn.Parameter(torch.zeros(len(OWN), 48))
            self.down, self.down_bias = nn.Parameter(down.clone()), nn.Parameter(torch.zeros(len(OWN), 16))
        def forward(self, x):
            gate, up = (x @ self.gate_up.mT + self.gate_up_bias[:, None]).chunk(2, -1)
            return (F.silu(gate) * up) @ self.down.mT + self.down_bias[:, None]

    class Interleaved(Stacked):
        def __init__(self, gate, up, down):
            super().__init__(gate, up, down)
            self.gate_up.data = torch.stack([gate, up], 2).flatten(1, 2).mT.contiguous()
            self.down.data = down.mT.contiguous()
        def forward(self, x):
            both = x @ self.gate_up + self.gate_up_bias[:, None]
            return (F.silu(both[..., ::2]) * both[..., 1::2]) @ self.down + self.down_bias[:, None]

    class Grouped(nn.Module):
        def __init__(self, gate, up, down):
            super().__init__()
            for number, weight in enumerate(gate):
                self.register_parameter(f"weight{number}", nn.Parameter(weight[:16].clone()))
        def forward(self, x):
            return torch.stack([F.linear(x, weight).tanh() for weight in self.parameters()])

    class Summed(torch.autograd.Function):  # over the ranks: in the forward, or else in the backward
        @staticmethod
        def forward(context, x, now):
            context.now, x = now, x.clone()
            if now and WORLD > 1:
                dist.all_reduce(x)
            return x
        @staticmethod
        def backward(context, gradient):
            return gradient if context.now else Summed.apply(gradient, True), None

    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.experts = nn.Linear(16, 4, bias=False), KIND(drawn(24, 16), drawn(24, 16), drawn(16, 24))
        def forward(self, x):
            rows = x.flatten(0, 1)
            shares = Summed.apply(self.router(rows).softmax(-1), False).T[OWN.start : OWN.stop, :, None]
            return x + Summed.apply((shares * self.experts(Summed.apply(rows, False))).sum(0), True).view_as(x)

    model = nn.Sequential(nn.Embedding(33, 16), Mixture(), Mixture(), nn.Linear(16, 33))
    model[2].router.weight.register_hook(lambda gradient: gradient * FACTOR)
    RANK, WORLD, average, world = 0, 1, list, WORLD
    rows = list(batches())
    batches, WORLD = lambda steps: rows, world
    train(model)
"""


def experts(kind, seed=0, factor=1):
    return EXPERTS.replace("KIND", kind).replace("SEED", str(seed)).replace("FACTOR", str(factor))


def answers(verdict):
    return ">".join(part["verdict"] for part in (verdict, verdict.get("after_alignment")) if part)


@pytest.mark.parametrize(
    ("ref", "test", "seed", "ranks", "expected"),
    [
        ("Stacked", "Modules", 0, 2, "rounding"),
        ("Stacked", "Modules", 2, 2, "setup>rounding"),
        ("Modules", "Stacked", 1, 2, "setup>rounding"),
        ("Modules", "Interleaved", 1, 1, "setup>rounding"),
        ("Grouped", "Grouped", 1, 2, "setup>rounding"),
    ],
)
def test_experts_are_paired_however_they_are_held(bench, ref, test, seed, ranks, expected):
    verdict = bench.check(experts(ref), experts(test, seed), "--steps", "2", ranks=ranks)
    assert (answers(verdict), verdict["coverage"]["parameters"]) == (expected, 1), verdict


def test_a_fault_behind_stacked_experts_is_placed(bench):
    verdict = bench.check(experts("Modules"), experts("Stacked", 1, factor=2), "--steps", "2", ranks=1)
    assert (answers(verdict), verdict["findings"][0]["tensor"]) == ("bug>bug", "2.router.weight")


# The test fuses two square matrices head by head, transposes a third, and draws other values. Shapes tell none of it.
PORTED = """
    torch.manual_seed(1)
    class Ported(nn.Module):
        def __init__(self):
            super().__init__()
            self.fused, self.turned = nn.Linear(16, 32), nn.Parameter(torch.randn(16, 16) / 4)
        def forward(self, x):
            b, a = self.fused(x).unflatten(-1, (4, 2, 4)).unbind(-2)
            return x + (a.tanh() * b * {}).flatten(-2) @ self.turned
    train(nn.Sequential(nn.Embedding(33, 16), Ported(), Ported(), nn.Linear(16, 33)))
"""
ORIGINAL = """
    class Original(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.out = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 16, bias=False)
        def forward(self, x):
            return x + self.out(self.a(x).tanh() * self.b(x))
    train(nn.Sequential(nn.Embedding(33, 16), Original(), Original(), nn.Linear(16, 33)))
"""
MAP = """# the port's name = the original's
{i}.fused.weight = stack({i}.b.weight.reshape(4, 4, 16), {i}.a.weight.reshape(4, 4, 16), dim=1).reshape(32, 16)
*.turned = *.out.weight.T
"""


@pytest.fixture(scope="module")
def ported(launcher, tmp_path_factory):
    """A check with no map, whose traces later tests judge again."""
    bench = Bench(launcher, tmp_path_factory.mktemp("ported"))
    assert answers(bench.check(ORIGINAL, PORTED.format(1), "--steps", "2", ranks=1)) == "inconclusive"
    return bench


def show(bench, text, *flags, encoding="utf-8"):
    (bench.folder / "map.txt").write_bytes(text.encode(encoding))
    done = bench.run([SHARDCHECK, "show", "--alignment", "out", "--map", "map.txt", "--json", *flags])
    return done.returncode, json.loads(done.stdout)


@pytest.mark.parametrize(("factor", "expected"), [(1, "setup>rounding"), (1.05, "bug>bug")])
def test_a_map_settles_what_shapes_cannot(bench, factor, expected):
    (bench.folder / "map.txt").write_text(MAP)
    verdict = bench.check(ORIGINAL, PORTED.format(factor), "--steps", "2", "--map", "map.txt", ranks=1)
    assert answers(verdict) == expected, verdict
    (bench.folder / "map.txt").unlink()  # the trace keeps it
    lines = [
        " ".join(line.split()) for line in bench.run([SHARDCHECK, "show", "--alignment", "out"]).stdout.splitlines()
    ]
    assert "1.turned [16, 16] 0 other map line 3 1.out.weight transposed" in lines
    assert "2.fused.bias [32] 0 other neighbours 2.b.bias, 2.a.bias" in lines


def matched(listing):
    return {row["name"]: row["reference"] for row in listing["weights"] if row["matched_by"] == "map"}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("1.turned = 2.out.weight\r\n2.turned = 1.out.weight\r\n", "utf-8-sig"),
        ("1.turned = 2.out.weight\r\n2.turned = 1.out.weight", "utf-16"),
        ("\n  1.turned\t2.out.weight  # swapped\n\n2.turned\u00a0:\u00a01.out.weight // too\n", "utf-8"),
        ('{"1.turned": "2.out.weight", "2.turned": "1.out.weight"}', "utf-8"),
        ("{\n  '1.turned': '2.out.weight',\n  \u201c2.turned\u201d: \u201c1.out.weight\u201d,\n}\n", "utf-8"),
        ("---\n- 1.turned: 2.out.weight\n- 2.turned: 1.out.weight\n", "utf-8"),
        ("2.out.weight -> 1.turned\r1.out.weight \u2192 2.turned\r", "utf-8"),
        ("module.1.turned,_orig_mod.2.out.weight;\n2.turned,1.out.weight\n2.turned,1.out.weight\n", "utf-8"),
        (
            "1.turned = torch.cat(\n  [2.out.weight[:8], 2.out.weight[8:]],\n  dim=0)\n2.turned = 1.out.weight.t().T",
            "utf-8",
        ),
    ],
)
def test_a_map_may_be_typed_in_many_ways(ported, text, encoding):
    status, listing = show(ported, text, encoding=encoding)
    assert (status, matched(listing)) == (0, {"1.turned": ["2.out.weight"], "2.turned": ["1.out.weight"]}), listing


@pytest.mark.parametrize(
    ("text", "message", "hint"),
    [
        ("1.turned = 1.uot.weight", "the reference has no weight `1.uot.weight`", "`1.out.weight`"),
        ("*.trned = *.out.weight", "the test has no weight `*.trned`", "`1.turned`, `2.turned`"),
        ("1.fused.weight = 1.a.weight", "shape [32, 16] in the test, and this line gives [16, 16]", "shapes"),
        ("1.fused.weight = cat(1.a.weight, 1.b.weight, 1)", "gives [16, 32]", "`.T`"),
        ("1.fused.weight = cat(1.a.weight, 0.weight.T)", "[16, 16], [16, 33] cannot be joined", "correct"),
        ("1.turned = 1.out.weight.reshape(5, -1)", "`.reshape(5, -1)` is impossible for the shape [16, 16]", "correct"),
        ("1.turned = 0.weight[20:36]", "`[20:36]` is impossible", "correct"),
        ("1.turned = {j}.out.weight", "has none on the left", "correct"),
        ("1.out.weight = 1.turned.T", "no weight `1.turned`", "the test's name goes on the left"),
        ("2.turned = 1.out.weight", "line 1 gives `2.turned` another source", "remove"),
        ("1.turned = cat(1.a.weight", "before the line's end", "TEST_NAME ="),
        ("1.turned = 1.out.weight * 2", "expected the line's end, not `* 2`", "TEST_NAME ="),
        ("1.turned = 1.out.weight.flip(0)", "`.T`, `.transpose`", "TEST_NAME ="),
        ("1.turned = stack(1.out.weight.contiguous({n}))", "too many tensors", "correct"),
        ("1.turned = 1.out.weight" + ".T" * 100, "too many steps", "TEST_NAME ="),
        ("1.turned = " + "cat(" * 20, "nested too deeply", "TEST_NAME ="),
    ],
)
def test_a_wrong_map_gets_its_line_and_a_remedy(ported, text, message, hint):
    status, report = show(ported, f"2.turned = 2.out.weight\n\n{text}\n")
    failure = report["failure"]
    assert (status, failure["file"], failure["line"]) == (2, "map.txt", 3), failure
    assert message in failure["message"] and hint in failure["hint"], failure


def test_no_mangled_map_crashes_the_reader(ported):
    chance = random.Random(0)
    for _ in range(150):
        text = list(MAP + "1.fused.bias = cat(shard(0.weight, 2, -1)[0], 1.a.bias[-16::2], 2.a.bias.permute(0))")
        for _ in range(chance.randrange(1, 4)):
            text[chance.randrange(len(text))] = chance.choice([*"()[]{}*.,:=-09 \n", "", "99999999999"])
        (ported.folder / "map.txt").write_text("".join(text))
        assert ported.run([SHARDCHECK, "show", "--alignment", "out", "--map", "map.txt"]).returncode in (0, 2)


def test_the_api_takes_a_map_and_a_wrong_one_stops_check_before_any_launch(ported):
    path, out = ported.folder / "api.txt", ported.folder / "out"
    path.write_text("1.turned = 1.uot.weight")
    with pytest.raises(shardcheck.Error, match=r"(?s)api.txt:1.*`1.out.weight`"):
        shardcheck.compare(out / "ref", out / "test", map=path)
    with pytest.raises(shardcheck.Error, match=r"no weight `1.uot.weight`"):
        shardcheck.check(out, "exit 7", map=path)
    path.write_text(MAP)
    assert shardcheck.compare(out / "ref", out / "test", twins=[out / "twin1"], map=path).verdict == "setup"


def any_view(chance, tensors, depth=3):
    """An expression in the map's language that PyTorch evaluates too."""
    if not depth:
        name = chance.choice(list(tensors))
        return name, tensors[name]
    text, value = any_view(chance, tensors, depth - 1)
    axis, order = chance.randrange(value.dim()), chance.sample(range(value.dim()), value.dim())
    first, step = chance.randrange(value.shape[axis]) // 2, chance.choice((1, 2, 3))
    part = chance.choice([n for n in range(1, 9) if value.numel() % n == 0])
    return chance.choice(
        [
            (f"{text}.permute({str(order)[1:-1]})", value.permute(order)),
            (f"{text}[{':, ' * axis}{first}::{step}]", value[(*[slice(None)] * axis, slice(first, None, step))]),
            (f"{text}.reshape({part}, -1)", value.reshape(part, -1)),
            (f"cat({text}, {text}, dim={axis})", torch.cat([value, value], axis)),
            (f"stack({text}, {text}, dim={axis + 1})", torch.stack([value, value], axis + 1)),
        ]
    )


def test_any_expression_means_what_it_does_in_pytorch(bench):
    chance, source = random.Random(0), torch.Generator().manual_seed(0)
    tensors = {"a": torch.randn(4, 6, generator=source), "b": torch.randn(2, 3, 4, generator=source)}
    views = [any_view(chance, tensors) for _ in range(200)]
    traces = []
    for held in (tensors, {f"v{number}": value.contiguous() for number, (_, value) in enumerate(views)}):
        torch.save(held, bench.folder / "held.pt")
        program = """
            model = nn.Identity()
            for name, value in torch.load("held.pt").items():
                model.register_parameter(name, nn.Parameter(value.clone()))
            model(torch.ones(2))
        """
        traces.append(bench.record(program).folder)
    (bench.folder / "map.txt").write_text("".join(f"v{number} = {text}\n" for number, (text, _) in enumerate(views)))
    done = bench.run([SHARDCHECK, "show", "--alignment", *traces, "--map", "map.txt", "--json"])
    assert [row["same_values"] for row in json.loads(done.stdout)["weights"]] == [True] * len(views), done.stdout


def test_a_map_holds_with_sketches(bench):
    (bench.folder / "map.txt").write_text("1.turned = 1.weight.T")
    program = """
        class Turned(nn.Module):
            def __init__(self):
                super().__init__()
                self.turned = nn.Parameter(torch.randn(128, 128) / 16)
            def forward(self, x):
                return x @ self.turned
        train(nn.Sequential(nn.Embedding(33, 128), {}, nn.Tanh(), nn.Linear(128, 33)))
    """
    ref, test = program.format("nn.Linear(128, 128, bias=False)"), program.format("Turned()")
    verdict = bench.check(ref, test, "--steps", "2", "--trace", "sketch", "--map", "map.txt", ranks=1)
    assert answers(verdict) == "setup>rounding", verdict


def test_an_fsdp_shard_that_repeats_another_weights_is_named_so(bench):
    """As DTensor's offsets do in PyTorch 2.11, where a weight is split twice."""
    source = """
        from torch.distributed.fsdp import fully_shard
        model = nn.Sequential(nn.Embedding(33, 16))
        for name, width in {"q": 16, "k": 16, "head": 33}.items():
            model.add_module(name, nn.Linear(16, width))
        if WORLD > 1:
            fully_shard(model, mesh=torch.distributed.device_mesh.init_device_mesh("cpu", (WORLD,)))
            for place, layer in enumerate(model):
                shard = layer.weight.detach().to_local()
                shard.normal_(std=0.1, generator=torch.Generator().manual_seed(place + RANK + 100 * (place % 3 == 0)))
        average = lambda gradients: None  # FSDP does
        train(model)
    """
    first = bench.check(source, source, "--no-pin")["findings"][0]
    assert (first["kind"], first["tensor"]) == ("shards_same_init", "q.weight") and "`k.weight`" in first["what"]
