"""What a twin, a replayed router and a rerun without dropout change in the program."""

import json

import pytest
import torch

from tests.e2e.capture.conftest import ROOT, Record


def twin_of(bench, source):
    reference = bench.record(source, "--steer")
    return reference, bench.record(source, "--steer", "--ref", reference.folder, "--twin", "1")


@pytest.mark.parametrize(("dtype", "unit"), [("float32", 2**-23), ("bfloat16", 2**-7)])
def test_the_first_activation_moves_by_one_unit_of_the_type_that_is_computed_in(bench, dtype, unit):
    source = f"model = network(); train(model, forward=torch.autocast('cpu', enabled={dtype != 'float32'})(model))"
    wanted = {"phase": "forward", "module": "0", "role": "out", "step": 2}
    before, after = (record.tensor(**wanted).double() for record in twin_of(bench, source))
    assert torch.equal((after - before).abs(), unit * 2 ** before.abs().log2().floor())


def test_autocast_inside_the_model_counts(bench):
    source = """
        class Mixed(nn.Sequential):
            def forward(self, x):
                x = self[0](x)
                with torch.autocast("cpu"):
                    return self[3](self[2](self[1](x))).float()
        train(Mixed(*network()), steps=1)
    """
    reference, twin = twin_of(bench, source)
    assert reference.find(event="pass")[-1]["compute"] == "bf16"
    before, after = (record.tensor(phase="forward", module="1.norm", role="out") for record in (reference, twin))
    assert (after - before).norm() > 2**-9 * before.norm()


def test_recomputation_sees_the_same_nudge(bench):
    source = """
        from torch.utils.checkpoint import checkpoint
        model = network()
        train(model, forward=lambda x: checkpoint(model, x, use_reentrant=False))
    """
    _, twin = twin_of(bench, source)
    assert twin.find(phase="backward", module="0")
    assert not twin.find(phase="recompute")


@pytest.mark.parametrize("in_place", [False, True])
def test_a_twin_crosses_a_kink_that_rounding_could(bench, in_place):
    source = f"""
        class Kink(nn.Module):
            def forward(self, x):
                return F.relu(x * 0 + torch.tensor([1e-7, 1e-4, -1e-7] + [1.0] * 30), inplace={in_place})
        train(nn.Sequential(*network(), Kink()), steps=1)
    """
    wanted = {"phase": "forward", "module": "4", "role": "out"}
    before, after = ((record.tensor(**wanted)[0, 0, :3] > 0).tolist() for record in twin_of(bench, source))
    assert (before, after) == ([True, True, False], [False, True, True])


def test_a_compiled_function_draws_the_same_mask_in_a_twin_whose_modules_run_eagerly(bench):
    source = """
        def other_stream(graph, inputs):  # as Inductor has
            return lambda *args: (torch.rand(1), graph(*args))[1]

        class Drop(nn.Module):
            def forward(self, x):
                return drop(x)

        drop = torch.compile(lambda x: F.dropout(x, 0.5), backend=other_stream)
        first, *rest = network()
        train(nn.Sequential(torch.compile(nn.Sequential(first), backend="eager"), Drop(), *rest), steps=1)
    """
    before, after = (record.tensor(phase="forward", module="1", role="out") for record in twin_of(bench, source))
    assert torch.equal(before == 0, after == 0)
    assert not torch.equal(before, after)


ROUTER = """
    from torch.utils.checkpoint import checkpoint

    class Router(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.experts = nn.Linear(16, 4), nn.Embedding(4, 16)

        def forward(self, x):
            scores = (self.gate(x) * 0 + torch.tensor([1.0, 1.0 + {lean}, 0.0, 0.0])).softmax(-1)
            weight, expert = {choose}
            return x + self.experts(expert).view_as(x) * weight.view(8, 6, 1)

    model = network()
    model[1] = Router()
    train(model, forward=lambda x: checkpoint(model, x, use_reentrant=False), steps=1)
"""


@pytest.mark.parametrize(
    "choose",
    ["scores.topk(1)", "torch.max(scores, dim=-1)", "(part[..., :1] for part in scores.sort(descending=True))"],
)
def test_only_a_near_tie_follows_the_reference(bench, choose):
    reference = bench.record(ROUTER.format(lean=-3e-7, choose=choose), "--steer")
    for lean, expert in ((3e-7, 0), (0.1, 1)):
        record = bench.record(ROUTER.format(lean=lean, choose=choose), "--steer", "--ref", reference.folder)
        used = record.tensor(phase="grad", parameter="1.experts.weight").abs().sum(1).nonzero()
        assert used.tolist() == [[expert]]
        assert not record.find(phase="recompute")


def test_dropout_is_switched_off_in_every_form(bench):
    source = """
        class Functional(nn.Module):
            def forward(self, x):
                x = torch.dropout(F.dropout(x), 0.2, True)
                return F.scaled_dot_product_attention(x, x, x, dropout_p=0.3)

        model = network(0.2)
        model[2] = nn.Sequential(Functional(), nn.TransformerEncoderLayer(16, 2, 32, batch_first=True))
        before = torch.get_rng_state()
        train(model, steps=1)
        print("drew", not torch.equal(before, torch.get_rng_state()))
    """
    assert "drew True" in bench.plain(source)
    # Only `check` asks for this, so the plan is written here.
    trace, plan = bench.folder / "trace", bench.folder / "plan.json"
    plan.write_text(json.dumps({"version": 1, "folder": str(trace), "run": "a", "steps": 1, "dropout_off": True}))
    library = next((ROOT / "build").glob("libshardcheck.[sd]*"))
    start = f"""
        os.environ.update(SHARDCHECK_PLAN="{plan}", SHARDCHECK_LIBRARY="{library}")
        from shardcheck.capture import install
        install()
    """
    assert "drew False" in bench.plain(start + source)
    assert Record(trace).find(event="step")
    assert not Record(trace).find(event="random")


def test_a_compiled_reference_may_hide_its_labels(bench):
    source = """
        class WithLoss(nn.Sequential):
            def forward(self, x, labels):
                return loss_of(super().forward(x), labels)
        model = WithLoss(*network())
        optimizer, call = torch.optim.SGD(model.parameters(), 0.1), {}
        for x, y in batches():
            call(x, y).backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    verdict = bench.check(source.format("torch.compile(model, backend='eager')"), source.format("model"), ranks=1)
    assert verdict["verdict"] == "rounding", verdict["summary"]
