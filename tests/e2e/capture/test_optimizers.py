"""What counts as a step, and what its optimizer is given."""

import pytest
import torch
from torch.testing import assert_close

from tests.e2e.capture.conftest import Record


def assert_in_lock_step(reference, record, parameter="1.up.weight", exact=True):
    assert not record.find(event="unsure")
    assert len(record.find(event="step")) == 3
    for step in (1, 2, 3):
        wanted = {"parameter": parameter, "step": step}
        expected = reference.tensor(phase="grad", **wanted)
        assert_close(record.tensor(phase="grad", **wanted), expected, rtol=0, atol=1e-4 * expected.abs().max())
    last = {"phase": "weight", "parameter": parameter, "step": 4}
    assert_close(record.tensor(**last), reference.tensor(**last), **({"rtol": 0, "atol": 0} if exact else {}))


SAME_AS_ADAM = {
    "closure": """
        model = network()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        for x, y in batches():
            def closure():
                optimizer.zero_grad()
                loss_of(model(x), y).backward()
                average(p.grad for p in model.parameters())
            optimizer.step(closure)
    """,
    "subclass that reduces": """
        class Reducing(torch.optim.AdamW):
            def step(self):
                reduce([p.grad for p in model.parameters()])
                super().step()
        model, reduce, average = network(), average, list
        train(model, Reducing(model.parameters(), 1e-2))
    """,
    "wrapper that reduces": """
        class Reducing(torch.optim.Optimizer):
            def __init__(self, inner):
                super().__init__(inner.param_groups, {})
                self.inner = inner
            def step(self):
                reduce([p.grad for p in model.parameters()])
                self.inner.step()
        model, reduce, average = network(), average, list
        train(model, Reducing(torch.optim.AdamW(model.parameters(), 1e-2)))
    """,
    "autograd.grad": """
        model = network()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        for x, y in batches():
            gradients = torch.autograd.grad(loss_of(model(x), y), list(model.parameters()))
            average(gradients)
            for parameter, gradient in zip(model.parameters(), gradients):
                parameter.grad = gradient
            optimizer.step()
    """,
    "steps inside backward": """
        model = network()
        def step(parameter):
            average([parameter.grad])
            optimizers[parameter].step()
            parameter.grad = None
        optimizers = {p: torch.optim.AdamW([p], 1e-2) for p in model.parameters()}
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(step)
        for x, y in batches():
            loss_of(model(x), y).backward()
    """,
    "weights loaded after a warm-up": """
        model, other = network(), network()
        saved = copy.deepcopy(model.state_dict())
        model.load_state_dict(other.state_dict())
        loss_of(model(torch.zeros(4, 6).long()), torch.zeros(4, 6).long()).backward()
        model.zero_grad()
        model.load_state_dict(saved)
        train(model)
    """,
    "ends at its last step": "train(network(), steps=3)",
}


@pytest.mark.parametrize("name", SAME_AS_ADAM)
def test_lock_step_holds_however_the_step_is_written(bench, reference, name):
    record = bench.record(SAME_AS_ADAM[name], "--steer", "--ref", reference.folder, ranks=2)
    assert_in_lock_step(reference, record)
    assert not any(line.get("reduces") for line in record.find(event="optimizer"))


def test_a_step_that_runs_collectives_says_so(bench):
    source = """
        class Reducing(torch.optim.Optimizer):
            def step(self):
                reduce([p.grad for p in model.parameters()])
        model, reduce, average = network(), average, list
        train(model, Reducing(model.parameters(), {}))
    """
    assert [line["reduces"] for line in bench.record(source, ranks=2).find(event="optimizer")] == [True] * 3


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_is_no_step(bench, reference, fused):
    source = f"""
        model, scaler = network(), torch.amp.GradScaler("cpu", 1024.0)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2, fused={fused})
        for number, (x, y) in enumerate([next(batches()), *batches()]):
            loss = loss_of(model(x), y)
            optimizer.zero_grad()
            scaler.scale(loss if number else loss * float("inf")).backward()
            scaler.step(optimizer)
            scaler.update()
    """
    record = bench.record(source, "--steer", "--ref", reference.folder)
    assert [(line["step"], line["overflow"]) for line in record.find(event="cleared")] == [(1, True)]
    assert [line["scale"] for line in record.find(phase="loss")] == [1024, 512, 512, 512]
    wanted = {"phase": "grad", "parameter": "3.weight", "step": 3}
    assert_close(record.tensor(**wanted) / record.find(**wanted)[0].get("scale", 1), reference.tensor(**wanted))


def test_a_first_pass_on_garbage_is_no_overflow(bench):
    record = bench.record("""
        model = nn.Sequential(Block(), Block())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(torch.full((2, 16), torch.nan)).sum().backward()
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.randn(2, 16)).sum().backward()
            optimizer.step()
    """)
    assert [line.get("overflow") for line in record.find(event="cleared")] == [None]


def test_clearing_between_forward_and_backward_keeps_that_pass(bench):
    record = bench.record("""
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x, y in batches(2):
            loss = loss_of(model(x), y)
            optimizer.zero_grad(set_to_none=False)
            loss.backward()
        optimizer.step()
    """)
    assert [line["before"] for line in record.find(event="cleared")] == [1]


def test_a_parameter_without_a_gradient_is_not_updated(bench):
    source = "model = network(); model.spare = nn.Parameter(torch.randn(5)); train(model)"
    record = bench.record(source, "--steer")
    assert not record.find(phase="grad", parameter="spare")
    first, *_, last = record.tensors(phase="weight", parameter="spare")
    assert torch.equal(first, last)


@pytest.mark.parametrize(
    ("clearing", "early"), [("model.zero_grad()", None), ("p.grad = None", None), ("p.grad.zero_()", True)]
)
def test_an_update_by_hand_is_recorded_and_not_steered(bench, clearing, early):
    source = f"""
        model = network()
        for x, y in batches():
            loss_of(model(x), y).backward()
            for p in model.parameters():
                p.data -= 0.5 * p.grad
            for p in model.parameters():
                {clearing}
    """
    record = bench.record(source, "--steer")
    assert [line["loss_factor"] for line in record.find(event="step")] == [1, 1, 1]
    assert record.find(event="note")
    assert {line.get("early") for line in record.find(phase="grad")} == {early}
    before, after = (record.tensor(phase="weight", parameter="3.weight", step=step) for step in (2, 3))
    assert_close(after, before - 0.5 * record.tensor(phase="grad", parameter="3.weight", step=2))


# Each defines the optimizer's tensors as a function of tensors that are shaped like the parameters.
CUTS = {
    "whole copies": "lambda ts: list(ts)",
    "two norms swapped": "lambda ts: [ts[i] for i in (0, 9, *range(2, 9), 1, *range(10, len(ts)))]",
    "a flat shard": "lambda ts: [padded(torch.cat([t.flatten() for t in ts])).chunk(2)[RANK]]",
    "flat, in reverse": "lambda ts: [padded(torch.cat([t.flatten() for t in ts[::-1]])).chunk(2)[RANK]]",
    "flat, aligned": "lambda ts: [torch.cat([padded(t.flatten(), 64) for t in ts]).chunk(2)[RANK]]",
    "a chunk of each": "lambda ts: [padded(t.flatten()).chunk(2)[RANK] for t in ts]",
    "chunks, joined": "lambda ts: [torch.cat([padded(t.flatten()).chunk(2)[RANK] for t in ts])]",
}
WITH_MASTERS = """
    padded = lambda t, n=2: F.pad(t, (0, -len(t) % n))
    cut = {cut}
    model = network()
    weights = list(model.parameters())
    masters = [t.clone().requires_grad_() for t in cut([w.detach() for w in weights])]
    optimizer = torch.optim.AdamW(masters, 1e-2)
    sizes = [w.numel() for w in weights]
    numbers = torch.arange(1, sum(sizes) + 1).split(sizes)
    places = torch.cat([t.flatten() for t in cut([n.view_as(w) for n, w in zip(numbers, weights)])])
    for x, y in batches():
        model.zero_grad()
        loss_of(model(x), y).backward()
        average(w.grad for w in weights)
        for master, gradient in zip(masters, cut([w.grad for w in weights])):
            master.grad = gradient.clone()
        optimizer.step()
        flat = torch.full([sum(sizes) + 1], -torch.inf)
        flat[places] = torch.cat([m.detach().flatten() for m in masters])
        dist.all_reduce(flat, dist.ReduceOp.MAX)
        for weight, values in zip(weights, flat[1:].split(sizes)):
            weight.data.copy_(values.view_as(weight))
"""


@pytest.mark.parametrize("name", CUTS)
def test_master_copies_are_mapped_by_value_and_order(bench, reference, name):
    folder = bench.record(WITH_MASTERS.format(cut=CUTS[name]), "--steer", "--ref", reference.folder, ranks=2).folder
    for record in (Record(folder, 0), Record(folder, 1)):
        assert not record.find(event="unsure")
        for parameter in reference.names["parameter"].values():
            last = {"phase": "weight", "parameter": parameter, "step": 4}
            assert torch.equal(record.tensor(**last), reference.tensor(**last)), parameter
            wanted = {"phase": "grad", "parameter": parameter, "step": 3}
            for line, run in zip(record.find(**wanted), record.tensors(**wanted), strict=True):
                whole = reference.tensor(**wanted).flatten()
                assert_close(run.flatten(), whole[line.get("first", 0) :][: run.numel()])


def test_copies_that_cannot_be_mapped_make_the_record_unsure(bench):
    cut = "lambda ts: [torch.cat([t.flatten() for t in ts]).flip(0)]"
    assert bench.record(WITH_MASTERS.format(cut=cut), "--steer", ranks=2).find(event="unsure")


def test_starting_values_that_do_not_last_make_the_record_unsure(bench):
    source = """
        model = network()
        model[1].register_forward_pre_hook(lambda block, args: block.norm.bias.data.zero_().numel() and None)
        train(model)
    """
    assert [line["stir"] for line in bench.record(source, "--steer").find(event="unsure")] == [True]


@pytest.mark.parametrize(
    "injected", ["torch.ones(())", "gradient.new_ones(())", "torch.ones((), device=gradient.device).to(gradient)"]
)
def test_a_loss_that_is_injected_in_backward_is_scaled_too_and_a_scalar_weight_only_once(bench, injected):
    source = f"""
        class Attach(torch.autograd.Function):
            forward = staticmethod(lambda context, x, loss, shift: x + shift)
            backward = staticmethod(lambda context, gradient: (gradient, {injected}, gradient.flatten().sum()))

        model = network()
        model[1].shift = nn.Parameter(torch.tensor(0.5))
        model[1].register_forward_hook(lambda block, args, out: Attach.apply(out, out.square().mean(), block.shift))
        train(model)
    """
    watched, steered = bench.record(source), bench.record(source, "--steer", "--no-thorough")
    factor = steered.find(event="step")[0]["loss_factor"]
    assert factor < 1
    for parameter in ("1.up.weight", "1.shift"):
        wanted = {"phase": "grad", "parameter": parameter, "step": 1}
        assert_close(steered.tensor(**wanted) / factor, watched.tensor(**wanted))


def test_a_gradient_may_have_any_stride_along_an_axis_of_one(bench):
    source = """
        model = nn.Conv2d(4, 4, 3, groups=4).to(memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            model(torch.randn(2, 4, 5, 5)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    plain, other = (
        bench.record(text, "--steer") for text in (source.replace("channels_last", "contiguous_format"), source)
    )
    assert torch.equal(*(record.tensors(phase="weight", parameter="weight")[-1] for record in (plain, other)))
