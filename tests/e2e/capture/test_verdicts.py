"""Programs of unusual shape, from end to end."""

import pytest

from tests.e2e.capture.conftest import Record

PLAIN = "train(network())"
HEALTHY = {
    "no root": """
        model = network()
        train(model, forward=lambda x: model[3](model[2](model[1](model[0](x)))))
    """,
    "a loss module": """
        criterion = nn.CrossEntropyLoss()
        loss_of = lambda logits, labels: criterion(logits.flatten(0, 1), labels.flatten())
        train(network())
    """,
    "functional_call": """
        model = network()
        cast = lambda: {name: weight.clone() for name, weight in model.named_parameters()}
        train(model, forward=lambda x: torch.func.functional_call(model, cast(), x))
    """,
    "evaluation on one rank": """
        model = network()
        def forward(x):
            with torch.no_grad():
                RANK or model(x.flip(1))
            return model(x)
        train(model, forward=forward)
    """,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_the_same_job_in_another_shape_is_rounding(bench, name):
    verdict = bench.check(PLAIN, HEALTHY[name])
    assert verdict["verdict"] == "rounding", verdict["summary"]


def test_weights_that_arrive_during_the_next_forward_are_no_bug_when_the_program_ends(bench):
    late = """
        model = network()
        optimizer = torch.optim.AdamW(model.parameters() if RANK == 0 else model[:3].parameters(), 1e-2)
        model[3].register_forward_pre_hook(lambda head, _: [dist.broadcast(p.data, 0) for p in head.parameters()][0])
        for x, y in batches(3):
            model.zero_grad()
            loss_of(model(x), y).backward()
            average(p.grad for p in model.parameters())
            optimizer.step()
    """
    verdict = bench.check(PLAIN, late)
    assert verdict["verdict"] in ("rounding", "inconclusive"), verdict["summary"]


def test_settings_are_pinned_behind_a_difference(bench):
    source = """
        model = network()
        model[1].norm.eps = {eps}
        optimizer = torch.optim.AdamW(model.parameters(), {rate})
        optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(model.parameters(), {clip}) and None)
        loss_of = lambda scores, labels: F.cross_entropy(scores.flatten(0, 1), labels.flatten(), label_smoothing={soft})
        train(model, optimizer)
    """
    ref, test = (
        source.format(eps=1e-5, rate=0.01, clip=0.1, soft=0.0),
        source.format(eps=0.1, rate=1, clip=0.2, soft=0.1),
    )
    verdict = bench.check(ref, test)
    assert (verdict["verdict"], verdict["after_alignment"]["verdict"]) == ("setup", "rounding"), verdict


@pytest.mark.parametrize("values", ["torch.linspace(0.5, 1.5, 16)", "torch.arange(16)"])
def test_a_buffer_in_another_order_is_named(bench, values):
    source = """
        model = network()
        model[1].register_buffer("table", {})
        model[1].register_forward_hook(lambda block, args, out: out * block.table)
        train(model)
    """
    verdict = bench.check(source.format(values), source.format(f"{values}.flip(0)"), "--no-pin", ranks=1)
    assert verdict["verdict"] == "setup", verdict["summary"]
    assert [finding["what"] for finding in verdict["findings"]] == ["its `table[16]` has other values"]


# A hand-written loss gives `backward` its gradient, so shardcheck cannot scale it.
NO_LOSS = """
    model = network()
    {fault}
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for step, (x, y) in enumerate(batches(), 1):
        logits = model(x)
        if step == {step}:
            logits.backward((logits.detach().softmax(-1) - F.one_hot(y, 33)) / y.numel())
        else:
            loss_of(logits, y).backward()
        optimizer.step()
        optimizer.zero_grad()
"""
WRONG_FORWARD = "model[1].up.register_forward_hook(lambda module, args, out: out * 1.5)"
WRONG_GRADIENT = "model[1].up.weight.register_hook(lambda gradient: gradient * 1.5)"


@pytest.mark.parametrize(
    ("fault", "step", "answer"),
    [(WRONG_GRADIENT, 1, "inconclusive"), (WRONG_GRADIENT, 2, "bug"), (WRONG_FORWARD, 1, "bug")],
    ids=["within its reach", "an earlier step", "an earlier phase"],
)
def test_a_doubt_excuses_only_what_its_cause_can_change(bench, fault, step, answer):
    verdict = bench.check(NO_LOSS.format(fault="", step=step), NO_LOSS.format(fault=fault, step=step), ranks=1)
    assert (verdict["verdict"], verdict["findings"][0]["step"]) == (answer, 1), verdict["summary"]
    assert ("no loss" in verdict["summary"]) == (answer == "inconclusive")
    assert [line["cause"] for line in Record(bench.folder / "out" / "test").find(event="unsure")] == ["no_loss"]


# Its gradient norm stays a little under 1.
CLIPPED = """
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

    @optimizer.register_step_pre_hook
    def clip(*_):
        weights, threshold = list(model.parameters()), {threshold}
        {clip}

    train(model, optimizer)
"""
KNOWN_CLIP = "nn.utils.clip_grad_norm_(weights, threshold)"
HAND_CLIP = "f = threshold / torch.stack([w.grad.norm() for w in {}]).norm(); [w.grad.mul_(min(f, 1)) for w in weights]"


@pytest.mark.parametrize(
    ("threshold", "counted", "answer"),
    [(1.0, "weights", "rounding"), (1.0, "weights[1:]", "bug"), (100.0, "weights[1:]", "rounding")],
)
def test_a_clip_that_the_norm_comes_near_is_made_to_act(bench, threshold, counted, answer):
    ref, test = (CLIPPED.format(threshold=threshold, clip=clip) for clip in (KNOWN_CLIP, HAND_CLIP.format(counted)))
    verdict = bench.check(ref, test, ranks=1)
    assert verdict["verdict"] == answer, verdict
    assert ("clipping was not tested" in str(verdict["notes"])) == (threshold == 100)
    assert ("so that the clip would act" in str(verdict["notes"])) == (answer == "bug")
