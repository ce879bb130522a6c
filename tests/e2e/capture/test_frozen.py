"""A model that no optimizer trains, and that feeds each step or is only evaluated."""

import pytest

DISTILS = """
    options = "{}".split()
    def model(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(16, 16), Block(), nn.Linear(16, 16))
    student, teacher = model(0), model(2 if "other-teacher" in options else 0).eval()
    teacher = student if "itself" in options else teacher.requires_grad_("trainable" in options)
    if "wrong" in options:
        teacher[1].up.register_forward_hook(lambda module, args, out: out * 1.5)
    optimizer = torch.optim.AdamW(student.parameters(), 1e-2)
    data = torch.Generator().manual_seed(3 if "other-data" in options else 1)
    torch.manual_seed(10 + RANK)
    for step in range(4):
        x, y = torch.randn(2, 8, 16, generator=data).chunk(WORLD, 1)[RANK]
        guess = student(x) if "student-first" in options else None
        with torch.set_grad_enabled("with-gradients" in options):
            if step % 2 == 0 or "at-times" not in options:
                taught = teacher(torch.ones(3, 16) if "evaluates" in options else x)
        if "latents" in options:
            y, time = torch.randn_like(taught), torch.randint(1, 9, (len(x), 1))
            x = taught + y / time
        elif "evaluates" not in options:
            y = y + 2 * taught
        loss = (student(x) if guess is None else guess).sub(y).square().mean()
        (loss * (2 if "doubled" in options else 1)).backward()
        average(weight.grad for weight in student.parameters())
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.mark.parametrize(
    ("both", "test", "answers", "kind"),
    [
        ("", "with-gradients", ["rounding"], None),
        ("trainable", "student-first", ["rounding"], None),
        ("", "other-teacher", ["setup", "rounding"], "init_by_layout"),
        ("trainable", "other-data", ["setup", "rounding"], "data_order"),
        ("itself", "other-data", ["setup", "rounding"], "data_order"),
        ("at-times", "other-teacher", ["setup", "inconclusive"], "init_by_layout"),
        ("evaluates", "other-data", ["setup", "rounding"], "data_order"),
        ("latents with-gradients", "", ["setup", "rounding"], "dropout_streams"),
        ("latents", "other-data doubled", ["bug", "bug"], "grad_wrong_divisor"),
    ],
)
def test_verdicts(bench, both, test, answers, kind):
    verdict = bench.check(DISTILS.format(both), DISTILS.format(f"{both} {test}"))
    assert [one["verdict"] for one in (verdict, verdict["after_alignment"]) if one] == answers, verdict
    assert next((finding["kind"] for finding in verdict["findings"]), None) == kind


def test_a_fault_in_the_teacher_is_placed_there(bench):
    verdict = bench.check(DISTILS.format(""), DISTILS.format("wrong"))
    assert (verdict["verdict"], verdict["findings"][0]["tensor"]) == ("bug", "FrozenSequential.1.up")


PLAYS = """
    maker, critic = (nn.Sequential(nn.Linear(16, 16), Block()) for _ in range(2))
    optimizers = {{model: torch.optim.Adam(model.parameters(), 1e-2) for model in (maker, critic)}}
    def learn(model, loss):
        model.zero_grad()
        loss.backward()
        average(weight.grad for weight in model.parameters())
        optimizers[model].step()
    torch.manual_seed(10 + RANK)
    for _ in range(4):
        real, noise = torch.randn(2, 8 // WORLD, 16)
        with torch.set_grad_enabled({}):
            fake = maker(noise).detach()
        learn(critic, F.softplus(critic(fake)).mean() + F.softplus(-critic(real)).mean())
        learn(maker, F.softplus(-critic(maker(noise))).mean())
"""


def test_a_generator_feeds_its_critics_step(bench):
    verdict = bench.check(PLAYS.format(True), PLAYS.format(False))
    assert (verdict["verdict"], verdict["after_alignment"]["verdict"]) == ("setup", "rounding"), verdict


ROLLS_OUT = """
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for x, y in batches():
        x = (x + {shift}) % 33
        with torch.no_grad():
            old = model(x).chunk({parts}) if {whole} else None
        for part, (tokens, labels) in enumerate(zip(x.chunk({parts}), y.chunk({parts}))):
            with torch.no_grad():
                before = old[part] if old else model(tokens)
            (loss_of(model(tokens) + before, labels) / {parts}).backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.mark.parametrize(
    ("shift", "whole", "answers"), [(0, False, ["rounding"]), (1, True, ["setup", "inconclusive"])]
)
def test_the_trained_model_reads_its_batch_first(bench, shift, whole, answers):
    ref, test = ROLLS_OUT.format(shift=0, parts=1, whole=whole), ROLLS_OUT.format(shift=shift, parts=2, whole=whole)
    verdict = bench.check(ref, test, ranks=1)
    assert [one["verdict"] for one in (verdict, verdict["after_alignment"]) if one] == answers, verdict
