"""Every number in src/logs/judge/limits.h decides a report: a phrase comes on one side of it only."""

import math
import re

import pytest

from tests.unit.logs.support import ROOT, megatron, run

U = 2**-8  # bf16
LOSS = 8.1234
GAP = "loss differs"
NORM_GAP = "gradient norm is \\d"
BUG = "^BUG"


def over(edge):
    return 1.15 * edge, 0.87 * edge


def under(edge):
    return over(edge)[::-1]


def at(step, value, other=0):
    return lambda k: value if k == step else other


def since(step, value, before=0):
    return lambda k: value if k >= step else before


def ramp(value):
    return lambda k: value * min(max(k - 10, 0) / 15, 1)


def around(middle, spread):
    return lambda k: middle * (1 + spread * (k % 3 - 1))


def level(value):
    return lambda k: value * (1 - 1e-5 * k)


def falls(steps):
    return lambda k: max(LOSS * (1 - (k - 1) / steps), 0.01)


def pair(steps=5, gap=0, times=1, norm_times=1, loss=None, norm=50.123, digits=14, precision="bf16", **more):
    """Two logs and the flags. The test's loss is `times` the reference's plus `gap`. Each may depend on the step."""

    def rows(gap, times=1, norm_times=1):
        for k in range(1, steps + 1) if isinstance(steps, int) else steps:
            a, b, c, d, e = (v(k) if callable(v) else v for v in (loss or level(LOSS), times, gap, norm, norm_times))
            yield k, a * b + c, d * e

    def table(rows):
        head, row = "step,loss,grad_norm\n", f"{{0}},{{1:.{digits}f}},{{2:.{digits}f}}\n"
        if more.get("no_steps"):
            head, row = head.partition(",")[2], row.partition(",")[2]
        return head + "".join(row.format(*values) for values in rows)

    ref, test = list(rows(0)), list(rows(gap, times, norm_times))
    if "both" in more:
        return [megatron(ref, **more["both"]), megatron(test, **more["both"], **more.get("own", {}))]
    baseline = ["--baseline", table(rows(more["baseline"]))] if "baseline" in more else []
    return [table(ref), table(test), *(["--precision", precision] if precision else []), *baseline]


def beside(name, ref, test):
    return [f"step,loss,{name}\n1,{LOSS},{value:.9f}\n2,8.0,{value:.9f}\n" for value in (ref, test)]


def skips(ref, test):
    def log(count):
        return megatron([(k, None, None, 0, 1) if 20 < k <= 20 + count else (k, LOSS, 1.5) for k in range(1, 40)])

    return [log(ref), log(test)]


def rates(times):
    return [
        "step,loss,lr\n" + "".join(f"{k},{LOSS},{0.001234567891 * each:.12f}\n" for k in (1, 2)) for each in (1, times)
    ]


def on_grid(values, digits):
    return pair(len(values), loss=lambda k: values[k - 1], digits=digits, precision=None)


def padded(ref, test):
    return pair(1, loss=math.log(ref), gap=math.log(test / ref))


def drawn_on_gpu(gap, norm_gap):
    own = {"tensor_model_parallel_size": 2}
    return pair(gap=gap, norm_times=at(1, 1 + norm_gap, 1), both={"use_cpu_initialization": None}, own=own)


def with_decimals(logs, *counts):
    return [re.sub(r"lm loss: \S+", f"lm loss: {LOSS:.{n}E}", log) for log, n in zip(logs, counts, strict=True)]


def wobble(k):
    return 0.02 * (-1) ** k


def other_weights(norm_times, steps=5):
    return pair(steps, gap=0.05, norm_times=norm_times)


def first_loss(loss, gap, **more):
    return pair(loss=level(loss), gap=at(1, gap), **more)


def first_norm(excess, **more):
    return pair(norm_times=at(1, 1 + excess, 1), **more)


LN_V = math.log(4096)
FP32_LIMIT = 32 * 2**-24 * LOSS
CHAOS = 400  # steps, after which the limit of rounding alone has passed that of chaos

# The names; two logs as a function of x; the x that gives the phrase and the x that does not; the phrase.
EDGES = [
    ("HALF_DIGIT", lambda x: pair(3, at(1, x), loss=8.1, digits=1, precision="fp32"), (0.2, 0.1), GAP),
    ("CLEARLY", lambda x: pair(norm=x, norm_times=2, digits=1), (1.3, 0.8), "norm is 2 times"),
    ("FLOAT_NOISE", lambda x: rates(1 + x), over(1e-5), "learning rate at step"),
    ("NEAR_ZERO", lambda x: pair(loss=x), under(1e-6), "shows nothing"),
    ("SHIFT_AGREES", lambda x: pair(gap=0.5, loss=lambda k: 9.1 - k / 2, times=1 + x), under(2e-3), "from 0 and"),
    ("GRID_SAMPLE", lambda x: on_grid([7 - k / 32 + 0.01 * (k >= x) for k in range(70)], 7), (64, 63), "bf16 numbers"),
    ("GRID_CHANCE", lambda x: on_grid([x] + [7 - k / 32 for k in range(1, 8)], 2), (8.0625, 7.0625), "bf16 numbers"),
    ("FP64_ROUNDOFF", lambda x: first_loss(LOSS, x, precision="fp64"), over(32 * 2**-40 * LOSS), GAP),
    ("FP32_ROUNDOFF ROUNDOFFS", lambda x: first_loss(LOSS, x, precision="fp32"), over(FP32_LIMIT), GAP),
    ("FP16_ROUNDOFF", lambda x: first_loss(LOSS, x, precision="fp16"), over(2**-11), GAP),
    ("BF16_ROUNDOFF", lambda x: first_loss(LOSS, x), over(U), GAP),
    ("FP8_ROUNDOFF", lambda x: first_loss(LOSS, x, precision="fp8"), over(2**-5), GAP),
    ("FP64_NORM", lambda x: first_norm(x, precision="fp64"), over(1e-9), NORM_GAP),
    ("FP32_NORM", lambda x: first_norm(x, precision="fp32"), over(1.5e-3), NORM_GAP),
    ("FP16_NORM", lambda x: first_norm(x, precision="tf32"), over(6 * 2**-11), NORM_GAP),
    ("BF16_NORM", first_norm, over(3 * U), NORM_GAP),
    ("FP8_NORM", lambda x: first_norm(x, precision="fp8"), over(2**-4), NORM_GAP),
    ("UNTRAINED_BELOW", lambda x: first_loss(LN_V - x, 0.6 * U, both={}), under(1), GAP),
    ("UNTRAINED_ABOVE", lambda x: first_loss(LN_V + x, 1.4 * U, both={}), over(4), GAP),
    ("LEAST_SPREAD", lambda x: first_loss(LN_V - 0.1, x, both={}), over(32 * U * 0.5 / 2048**0.5), GAP),
    ("SHARED_ERROR", lambda x: first_loss(20.1, x), over(U * 20.1 / 4), GAP),
    ("TRAINED_LOSS", lambda x: first_loss(x, 1.5 * U), over(4), GAP),
    ("TRAINED_ROUNDOFFS", lambda x: first_loss(2.1, x), over(2 * U), GAP),
    ("HIGHEST_ENTROPY", lambda x: first_loss(x, 2 * U), under(13), GAP),
    ("UNTRAINED_LOSS", lambda x: first_norm(0.2, loss=x + 0.01, no_steps=True), over(10), BUG),
    ("EXPERT_LOSS", lambda x: first_loss(2.1, x, both={"num_experts": 8}), over(8 * U), GAP),
    ("EXPERT_NORM", lambda x: first_norm(x, both={"num_experts": 8}), over(6 * U), NORM_GAP),
    ("SAME_START", lambda x: pair(gap=since(2, 0.3, x)), under(U / 6), BUG),
    ("SAME_START_DIGITS", lambda x: pair(loss=x, gap=at(2, 0.3), digits=3), (2.301, 1.741), BUG),
    ("SAME_NORM", lambda x: drawn_on_gpu(1e-4, x), over(3 * U / 4), "drawn on the GPU"),
    ("IDENTICAL", lambda x: drawn_on_gpu(x, 0.006), over(2e-6 * LOSS + 1e-6), "drawn on the GPU"),
    ("IDENTICAL_DIGITS", lambda x: with_decimals(drawn_on_gpu(0, 0.006), x, 4), (4, 5), "drawn on the GPU"),
    ("NORMS_OF_FP32", lambda x: first_norm(x, gap=at(2, 1e-3), precision=None), under(3e-6), "too much for fp32"),
    ("TF32_EXCESS", lambda x: pair(gap=at(2, x), precision="fp32"), under(100 * FP32_LIMIT * 2**1.5), "TF32 was off"),
    ("LATE_START_NARROW", lambda x: pair(range(100, 105), at(100, x)), over(2 * U), GAP),
    ("LATE_START_WIDE", lambda x: pair([999, 1000], at(999, x), precision="fp32"), over(FP32_LIMIT * 100**1.5), GAP),
    ("PADDING_UNIT", lambda x: padded(x, 50432), (50368, 50336), "padded to two sizes"),
    ("MOST_PADDING", lambda x: padded(1088, x), (1152, 1280), "padded to two sizes"),
    ("FIRST_FEW", lambda x: pair(x, norm_times=1.01), (5, 4), "steadily"),
    ("EARLY", lambda x: pair(12, since(x, 0.5)), (10, 11), BUG),
    ("EARLY_NORMS", lambda x: pair(norm_times=at(x, 1.5, 1)), (3, 4), BUG),
    ("RECENT", lambda x: pair(x, norm_times=since(6, 1.5, 1)), (20, 19), "drifts one way"),
    ("LASTING", lambda x: pair(12, norm_times=since(13 - x, 1.5, 1)), (4, 3), NORM_GAP),
    ("FAR_AT_FIRST", first_norm, over(2 * 3 * U), BUG),
    ("FAR", lambda x: pair(gap=at(2, x)), over(4 * 2 * U), BUG),
    ("HEADROOM", lambda x: pair(norm_times=at(2, 1 + x, 1)), over(2 * 2 * 3 * U), NORM_GAP),
    ("CHAOS_STEP", lambda x: pair(7, lambda k: {5: 0.01, 6: x}.get(k, 0)), over(0.1), GAP),
    ("CHAOS_OF_LOSS", lambda x: pair(CHAOS, at(CHAOS, x)), over(0.12 * LOSS), GAP),
    ("CHAOS_OF_FIRST", lambda x: pair(CHAOS, at(CHAOS, x), loss=falls(300)), over(0.02 * LOSS), GAP),
    ("CHAOS_OF_CHANGE", lambda x: pair(CHAOS, at(CHAOS - 1, x), loss=lambda k: 1.11 - k % 2), over(2), GAP),
    ("DRIFT_OF_LOSS", lambda x: pair(40, ramp(x)), over(0.04 * LOSS), "drifts one way"),
    ("DRIFT_OF_FIRST", lambda x: pair(40, ramp(x), loss=falls(20)), over(0.01 * LOSS), "drifts one way"),
    ("DRIFT_OF_NORM", lambda x: pair(40, norm_times=since(10, 1 + x, 1)), over(0.3), "drifts one way"),
    ("DRIFT_SHARE ONE_WAY", lambda x: pair(100, norm_times=since(101 - x, 2, 1)), (23, 22), "drifts one way"),
    ("FEW_RECORDS", lambda x: pair([1, 500], at(500, x)), over(0.02 * LOSS), "more than healthy runs drift"),
    ("SPIKE_NORM", lambda x: pair(gap=at(5, 0.2), norm=at(3, 1.1 * x, 1.1)), under(3), BUG),
    ("SPIKE_LOSS", lambda x: pair(gap=at(5, 0.2), loss=at(3, LOSS * (1 + x), LOSS)), under(0.25), BUG),
    ("SPIKE_CHANGES", lambda x: pair(gap=at(5, 0.3), loss=lambda k: [1.1, 0.6, 0.1, x, 0.1][k - 1]), under(2.1), BUG),
    ("JUMP_STAYS", lambda x: pair(40, lambda k: 0.1 * ((k == 30) + x * (k > 30))), over(0.5), "jumps"),
    ("BIAS", lambda x: pair(norm_times=1 + x), over(0.6 * 3 * U), "steadily"),
    ("BIAS_SPREAD", lambda x: pair(norm_times=lambda k: 1 + around(0.009, x / 2)(k)), under(0.25), "steadily"),
    ("MOST_OVERFLOWS", lambda x: pair(70, norm_times=since(x + 1, 1, math.inf), precision="fp16"), (64, 63), "NaN"),
    ("EXTRA_SKIPS", lambda x: skips(0, x), (4, 3), "skip different steps"),
    ("MORE_SKIPS", lambda x: skips(4, x), (12, 11), "skip different steps"),
    ("BASELINE_MARGIN", lambda x: pair(40, at(20, x), baseline=wobble), over(6 * 0.02), GAP),
    ("BASELINE_FLOOR", lambda x: pair(40, at(8, x), baseline=1e-6), over(8 * U / 8), GAP),
    ("FLOOR_GROWTH", lambda x: pair(40, at(39, x), baseline=1e-6), over(16 * U / 8), GAP),
    ("DRIFT_OF_BASELINE", lambda x: pair(40, ramp(x), baseline=wobble), over(3 * 0.02 + U), "drifts one way"),
    ("FEWEST_ALIKE", lambda x: other_weights(around(2, 0.03), x), (3, 2), "norm is 2 times"),
    (
        "MOST_RATIOS MOST_AGREE",
        lambda x: pair(range(101, 181), norm_times=lambda k: around(2, 0.03)(k) if k <= 100 + x else 1),
        (25, 24),
        "norm is 2 times",
    ),
    ("EXACT_FACTOR", lambda x: pair(1, times=2 * (1 + x)), under(2e-4), "loss is 2 times"),
    ("NEAR_FACTOR", lambda x: pair(times=2 * (1 + x)), under(0.01), "loss is 2 times"),
    ("NEAR_WHOLE", lambda x: pair(times=100 + x), under(0.1), "loss is 100 times"),
    ("STEADY", lambda x: pair(times=2, norm_times=1 + x), under(0.03), "norms agree"),
    ("BLURRED_FACTOR", lambda x: other_weights(around(2 * (1 + x), 0.02)), under(0.04), "norm is 2 times"),
    ("BLURRED_SPREAD", lambda x: other_weights(around(2, x)), under(0.12), "norm is 2 times"),
    ("VAST", lambda x: other_weights(around(x, 0.2)), over(16), "norm is about"),
    ("VAST_SPREAD", lambda x: other_weights(around(100, x)), under(0.75), "norm is about"),
    ("OFFSET_AT_LEAST", lambda x: pair(gap=math.log(2) + x, precision="fp32"), under(5e-3), "by ln 2"),
    ("OFFSET_AT_MOST", lambda x: pair(gap=since(2, math.log(2) * (1 + x), math.log(2))), under(0.05), "by ln 2"),
    ("NORM_MOVES", lambda x: pair(times=around(0.6, 0.1), norm=at(2, 1.1 * (1 + x), 1.1)), over(0.05), "is about 0"),
    ("RANKS_SHARE", lambda x: pair(times=around(x, 0.05), norm=at(2, 2.2, 1.1)), under(0.75), "is about 0"),
    ("REDRAWN_NORM", lambda x: pair(gap=0.05, norm_times=x, both={}, own={"seed": 1}), over(1.5), "a bug may hide"),
    ("UNREAD_GAP", lambda x: beside("reward", 0.5, 0.5 * (1 + x)), over(0.01), "apart: `reward`"),
    ("LEAST_TERM", lambda x: beside("kl", 1e-3, 1e-3 + x), over(0.1 * 0.02 + 1e-4), "in `kl`"),
]


@pytest.mark.parametrize(("names", "logs", "values", "phrase"), EDGES, ids=[edge[0] for edge in EDGES])
def test_the_report_changes_at_the_limit(names, logs, values, phrase, save):
    def report(x):
        done = run("--no-plot", *(save(word) if "\n" in word else word for word in logs(x)))
        assert done.returncode != 2, done.stderr
        return " ".join(done.stdout.decode().split())

    with_phrase, without = map(report, values)
    assert re.search(phrase, with_phrase), with_phrase
    assert not re.search(phrase, without), without


def test_every_number_has_a_case_and_a_reason():
    table = re.findall(r"#define (\w+) (.*)", (ROOT / "src/logs/judge/limits.h").read_text())
    assert {name for name, _ in table} == {name for edge in EDGES for name in edge[0].split()}
    assert all("/*" in rest for _, rest in table)
