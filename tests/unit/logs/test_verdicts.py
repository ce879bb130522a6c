"""Each signature and each set-up cause, planted in a made-up run."""

import csv
import math

import pytest

from tests.unit.logs.support import curve, judge, megatron, megatron_line, rounded, run, table

REF = curve()
HEALTHY = rounded(REF)
TP2 = {"tensor_model_parallel_size": 2}


def changed(loss=lambda k, value: value, norm=lambda k, value: value, rows=HEALTHY):
    return [(k, loss(k, a), norm(k, b)) for k, a, b in rows]


def scaled(loss=1.0, norm=1.0, rows=HEALTHY):
    return changed(lambda k, value: value * loss, lambda k, value: value * norm, rows)


def outcome(verdict):
    return verdict["verdict"], verdict["findings"][0]["kind"] if verdict["findings"] else None


REDRAWN = changed(lambda k, value: value + 0.03 * math.cos(k), lambda k, value: value * (1 + 0.03 * math.sin(k)))

# The test's rows; its verdict with and without a configuration; the kind; a word of the summary.
SIGNS = {
    "chaos": (HEALTHY, "rounding", "rounding", None, "bf16"),
    "norm x4": (scaled(norm=4), "bug", "bug", "grad_wrong_divisor", " 4 times"),
    "norm /2": (scaled(norm=0.5), "bug", "bug", "grad_wrong_divisor", "1/2"),
    "norm /sqrt 2": (scaled(norm=2**-0.5), "bug", "bug", "grad_norm_partial", "1/sqrt 2"),
    "norm x sqrt 8": (scaled(norm=8**0.5), "bug", "bug", "grad_norm_counts_replicas", "sqrt 8"),
    "norm x1.06": (scaled(norm=1.06), "bug", "bug", "unexplained", "gradient norm"),
    "norm x1.01": (scaled(norm=1.01), "inconclusive", "inconclusive", "unexplained", "steadily"),
    "both x2": (scaled(2, 2), "bug", "bug", "loss_not_divided", " 2 times"),
    "only the logged loss": (scaled(loss=0.25), "setup", "setup", "logged_value_differs", "1/4"),
    "one rank's share": (
        changed(lambda k, value: value * (0.48, 0.55, 0.44)[k % 3]),
        "setup",
        "setup",
        "logged_value_differs",
        "about 0.",
    ),
    "ln 2": (changed(lambda k, value: value + math.log(2)), "bug", "bug", "vocab_loss_local", "ln 2"),
    "first loss": (REDRAWN, "bug", "inconclusive", "unexplained", "step 1"),
    "early jump": (changed(lambda k, value: value + 0.2 * (k > 1)), "bug", "bug", "unexplained", "step 2"),
    "late jump": (
        changed(lambda k, value: value + 0.25 * (k >= 40)),
        "inconclusive",
        "inconclusive",
        "unexplained",
        "jumps",
    ),
    "drift": (
        changed(lambda k, value: value + 0.005 * max(k - 10, 0)),
        "inconclusive",
        "inconclusive",
        "unexplained",
        "one way",
    ),
    "late norm": (
        changed(norm=lambda k, value: value * (1 + (k > 30))),
        "inconclusive",
        "inconclusive",
        "unexplained",
        "norm",
    ),
    "nan": (changed(lambda k, value: math.nan if k >= 30 else value), "bug", "bug", "unexplained", "NaN"),
    "one step": (HEALTHY[:1], "inconclusive", "inconclusive", "too_little_compared", "only one"),
}


@pytest.mark.parametrize("name", SIGNS)
def test_signature(name, save):
    rows, with_settings, without, kind, word = SIGNS[name]
    full = judge(save(megatron(REF)), save(megatron(rows, **TP2)))
    bare = judge(save(table(REF)), save(table(rows)))
    assert (outcome(full), outcome(bare)) == ((with_settings, kind), (without, kind))
    assert word in full["summary"] and word in bare["summary"]


# Settings of both runs, then of the test alone; its rows; the outcome; what the next step must say.
CAUSES = {
    "padding": ({}, {**TP2, "padded": 4352}, REDRAWN, ("setup", "vocab_padding"), "--make-vocab-size-divisible-by 256"),
    "gpu init": (
        {"use_cpu_initialization": None},
        TP2,
        REDRAWN,
        ("setup", "init_by_layout"),
        "--use-cpu-initialization",
    ),
    "gpu init, dp": (
        {"use_cpu_initialization": None},
        {"data_parallel_size": 2},
        REDRAWN,
        ("bug", "unexplained"),
        "check",
    ),
    "pipeline": ({}, {"pipeline_model_parallel_size": 2}, REDRAWN, ("setup", "init_by_layout"), "checkpoint"),
    "pipeline, same weights": ({}, {"pipeline_model_parallel_size": 2}, HEALTHY, ("rounding", None), None),
    "dropout": ({"hidden_dropout": 0.1}, TP2, HEALTHY, ("setup", "dropout_streams"), "--hidden-dropout 0"),
    "dropout hides no factor": (
        {"hidden_dropout": 0.1},
        TP2,
        scaled(norm=2, rows=REDRAWN),
        ("bug", "grad_wrong_divisor"),
        "divisor",
    ),
    "batch": ({}, {"global_batch_size": 16}, REDRAWN, ("setup", "global_batch"), "--global-batch-size 8"),
    "below the noise": ({}, {"adam_beta2": 0.999}, HEALTHY, ("setup", "hidden_default"), "--adam-beta2 0.95"),
    "acts too late": ({}, {"adam_beta2": 0.999}, scaled(norm=1.1), ("bug", "unexplained"), "check"),
    "precision": (
        {},
        {"bf16": False, "params_dtype": "torch.float32"},
        HEALTHY,
        ("setup", "precision_flags"),
        "precision",
    ),
    "other data": ({}, {"data_path": "['/b']"}, REDRAWN, ("setup", "data_order"), "data_path"),
    "a copy of the data": ({}, {"data_path": "['/b']"}, HEALTHY, ("rounding", None), None),
    "an empty checkpoint folder": ({"load": "a"}, {"load": "b"}, REDRAWN, ("bug", "unexplained"), "check"),
    "unknown": ({"flavour": 1}, {"flavour": 2}, REDRAWN, ("inconclusive", "unexplained"), "check"),
    "harmless": ({"wandb_dir": "a"}, {"wandb_dir": "b"}, REDRAWN, ("bug", "unexplained"), "check"),
    "rate": (
        {},
        {},
        [(*row, 1e-3 * (1 + (row[0] > 4))) for row in HEALTHY],
        ("setup", "lr_schedule_by_world"),
        "schedule",
    ),
}


@pytest.mark.parametrize("name", CAUSES)
def test_setup_cause(name, save):
    both, own, rows, wanted, advice = CAUSES[name]
    verdict = judge(save(megatron(REF, **both)), save(megatron(rows, **{**both, **own})))
    assert outcome(verdict) == wanted
    assert advice is None or advice in verdict["findings"][0]["next"]


def test_a_line_that_a_launcher_split_is_no_difference(save):
    text = megatron(REF, min_lr=0.0)
    start, end = text.index("  lr ."), text.index("  tensor_model")
    ref = save(text)
    for at in range(start, end, 3):
        lines = (text[:at] + "\n" + text[at:]).splitlines()
        assert judge(ref, save("".join(f"0: {line}\n" for line in lines)))["verdict"] == "rounding", text[start:at]


def test_the_limit_follows_the_precision_and_the_printed_digits(save):
    ref, test = save(table(REF)), save(table(changed(lambda k, value: value + 1e-3 * (k > 1), rows=REF)))
    assert judge(ref, test, "--precision", "fp32")["verdict"] == "bug"
    assert judge(ref, test, "--precision", "bf16")["verdict"] == "rounding"
    assert "--precision" in judge(ref, test)["findings"][0]["next"]
    for digits in ".2f", ".3g":
        coarse = save("".join(f"step {k} loss {loss:{digits}}\n" for k, loss, _ in REF))
        assert judge(ref, coarse, "--precision", "fp32")["verdict"] == "rounding"


def test_a_norm_summed_in_fp32_may_be_off_by_a_thousandth(save):
    ref = save(table(REF))
    for factor, verdict in (1.001, "rounding"), (1.004, "inconclusive"), (1.01, "bug"):
        assert judge(ref, save(table(scaled(norm=factor, rows=REF))), "--precision", "fp32")["verdict"] == verdict


def test_losses_rounded_to_bf16_may_differ_by_one_jump(save):
    def on_grid(rows, offset):
        spacings = [2.0 ** (math.frexp(loss)[1] - 8) for _, loss, _ in rows]
        losses = [math.floor(row[1] / spacing + offset) * spacing for row, spacing in zip(rows, spacings, strict=True)]
        return "step,loss\n" + "".join(f"{k},{loss:.6f}\n" for k, loss in enumerate(losses))

    assert judge(save(on_grid(REF, 0)), save(on_grid(REF, 0.9)))["verdict"] == "rounding"


def means(rows, span):
    return [(k, sum(row[1] for row in rows[k - span : k]) / span, norm) for k, _, norm in rows[span - 1 :: span]]


def test_means_are_compared_over_the_same_steps(save):
    for ref in megatron(REF), table(REF), megatron(means(REF, 5)):
        assert judge(save(ref), save(megatron(means(HEALTHY, 10))))["verdict"] == "rounding"
    assert judge(save(megatron(means(REF, 4))), save(megatron(means(REF, 10))))["verdict"] == "inconclusive"
    late = [save(megatron(means(rows, 10))) for rows in (REF, scaled(norm=2), changed(lambda k, value: value + 0.05))]
    assert [judge(late[0], test)["verdict"] for test in late[1:]] == ["bug", "inconclusive"]


def test_new_megatron_keeps_the_first_step_in_the_second_line(save):
    rows = [REF[0], (2, (REF[0][1] + REF[1][1]) / 2, REF[1][2]), *REF[2:]]
    for stamp in "2026-01-09 10:00:00", "2026-03-01 10:00:00.123456":
        new = save("".join(megatron_line(*row, stamp=stamp) for row in rows))
        assert judge(save(megatron(REF)), new)["verdict"] == judge(new, save(table(REF)))["verdict"] == "rounding"


def test_steps_from_zero_meet_steps_from_one(save):
    from_zero = [(k - 1, loss, norm) for k, loss, norm in scaled(norm=1.1)]
    assert judge(save(table(from_zero)), save(megatron(REF)))["findings"][0]["step"] == 1
    from_zero = [(k - 1, loss, norm) for k, loss, norm in REF]
    assert judge(save(table(from_zero)), save(table(from_zero[1:])))["verdict"] == "rounding"


def test_a_flat_curve_is_not_shifted_to_leave_out_its_first_step(save):
    flat = [(k, 8.1234 - 1e-4 * k, 1.234) for k in range(1, 6)]
    assert judge(save(table(flat)), save(table([(1, 8.15, 1.234), *flat[1:]])))["findings"][0]["step"] == 1


def test_skipped_steps(save):
    def fp16(skips, rows):
        lines = [(k, None, None, 0, 1) for k in range(1, skips + 1)] + [(k + skips, *rest) for k, *rest in rows]
        return save(megatron(lines, bf16=False, params_dtype="torch.float16"))

    assert judge(fp16(15, REF), fp16(15, rounded(REF, 1e-5)))["verdict"] == "rounding"
    assert judge(fp16(15, REF), fp16(15, scaled(norm=1.1, rows=REF)))["verdict"] == "bug"
    assert outcome(judge(fp16(15, REF), fp16(16, REF))) == ("inconclusive", "loss_scale_skip")
    assert judge(fp16(5, []), fp16(5, []))["verdict"] == "inconclusive"


def test_nan_in_both_runs_proves_nothing(save):
    text = table(SIGNS["nan"][0])
    assert "in both runs" in judge(save(text), save(text))["summary"]


def test_ranks_that_log_their_own_losses_are_averaged(save, tmp_path):
    def lines(rank):
        return [f"[rank {rank}] step {k} loss {loss + (rank - 0.5) / k:.7f}\n" for k, loss, _ in REF]

    (tmp_path / "ranks").mkdir()
    for rank in 0, 1:
        (tmp_path / "ranks" / f"rank{rank}.log").write_text("".join(lines(rank)))
    for test in tmp_path / "ranks", save("".join(lines(0) + lines(1))):
        assert judge(save(table(REF)), test, "--precision", "fp32")["verdict"] == "rounding"
    assert judge(save(table(REF)), tmp_path / "ranks" / "rank0.log")["verdict"] == "inconclusive"


def test_a_baseline_tightens_and_widens_the_limits(save):
    ref, quiet, wild = save(table(REF)), save(table(rounded(REF, seed=2))), save(table(rounded(REF, 2e-3, seed=3)))
    subtle, wide = save(table(scaled(norm=1.0065))), save(table(SIGNS["drift"][0]))
    assert [judge(ref, subtle, *more)["verdict"] for more in ([], ["--baseline", quiet])] == ["rounding", "bug"]
    assert [judge(ref, wide, "--baseline", *logs)["verdict"] for logs in ([quiet], [quiet, wild])] == [
        "inconclusive",
        "rounding",
    ]
    assert judge(ref, save(table(HEALTHY)), "--baseline", quiet)["verdict"] == "rounding"
    assert b"measures no noise" in run(ref, subtle, "--baseline", ref).stdout


def test_keys_may_suit_only_one_of_the_logs(save):
    own = save("".join(f"n={k} obj={loss:.6f}\n" for k, loss, _ in HEALTHY))
    assert judge(save(megatron(REF)), own, "--loss-key", "obj", "--step-key", "n")["verdict"] == "rounding"


def test_rounding_says_what_it_does_not_prove_and_plots_the_series(save, tmp_path):
    text = run(save(table(REF)), save(table(HEALTHY)), "--csv", tmp_path / "series.csv").stdout.decode()
    assert "most silent bugs do not show in a loss" in text and "shardcheck check --ref" in text
    assert "o reference" in text and text.count("*") >= 60
    with (tmp_path / "series.csv").open() as file:
        rows = [
            (int(row["step"]), float(row["ref_loss"]), float(row["test_grad_norm"])) for row in csv.DictReader(file)
        ]
    assert rows == [
        (k, round(loss, 7), round(norm, 7)) for (k, loss, _), (_, _, norm) in zip(REF, HEALTHY, strict=True)
    ]
