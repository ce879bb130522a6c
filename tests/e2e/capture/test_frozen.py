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
    for _ in range(4):
        x, y = torch.randn(2, 8, 16, generator=data).chunk(WORLD, 1)[RANK]
        guess = student(x) if "student-first" in options else None
        with torch.set_grad_enabled("with-gradients" in options):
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
    assert (verdict["verdict"], verdict["findings"][0]["tensor"]) == ("bug", "Sequential.1.up")
