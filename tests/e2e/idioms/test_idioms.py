import subprocess
from pathlib import Path

import pytest

from tests.support.harness.run import SHARDCHECK, describe

PROGRAM = str(Path(__file__).with_name("program.py"))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("idiom", ["bare", "stacked", "copied", "fused", "convolutions"])
def test_a_healthy_pair_and_a_fault(check, idiom, precision):
    for variant, verdict in (("", "rounding"), ("fault", "bug")):
        report = check(idiom, precision, test=variant)
        assert report.get("verdict") == verdict, describe(report)


@pytest.mark.parametrize(
    ("idiom", "both", "test", "kind", "aligned"),
    [
        ("copied", "", "other-seed", "init_by_layout", "rounding"),
        ("stacked", "", "other-seed", "init_by_layout", "rounding"),
        ("fused", "", "other-seed", "init_by_layout", "rounding"),
        ("bare", "summed-loss", "larger-batch", "global_batch", "inconclusive"),
        ("copied", "noise", "", "noise_repeats", "rounding"),
        ("copied", "no-seed", "", "init_by_layout", "rounding"),
        ("copied", "dropout", "", "dropout_streams", "rounding"),
        ("copied", "unseeded-masks", "", "dropout_streams", "rounding"),
        ("copied", "random-buffer", "other-seed", "init_by_layout", "inconclusive"),
        ("bare", "", "other-data", "data_order", "rounding"),
        ("convolutions", "batch-norm", "", "batch_statistics", "rounding"),
    ],
)
def test_a_set_up_difference(check, idiom, both, test, kind, aligned):
    report = check(idiom, "fp32", both=both, test=test)
    assert report.get("verdict") == "setup", describe(report)
    assert (report["findings"][0]["kind"], report["after_alignment"]["verdict"]) == (kind, aligned)
    assert report["after_alignment"]["shares"]


def test_gradients_that_are_all_zero_prove_nothing(check):
    report = check("bare", "fp32", both="zero-loss")
    assert (report["verdict"], report["findings"][0]["kind"]) == ("inconclusive", "zero_gradient")


def test_a_term_added_to_the_gradients_does_not_pass_a_fault(check):
    report = check("copied", "fp32", both="decay-by-hand", test="fault")
    assert report["verdict"] in ("bug", "inconclusive"), describe(report)


def test_a_clip_by_value_is_no_noise(check):
    report = check("convolutions", "fp32", both="clip-by-value")
    assert report["verdict"] == "rounding", describe(report)


def test_a_weight_that_only_one_run_has_is_listed(check):
    report = check("stacked", "fp32", test="extra-weight")
    assert report["verdict"] == "inconclusive", describe(report)
    assert "head.0.weight" in report["coverage"]["unmatched"]


def test_a_noisier_kernel_in_the_test_is_measured_by_its_own_twin(check, tmp_path):
    report = check("noisy", "bf16")
    assert report["verdict"] == "rounding", describe(report)
    assert (tmp_path / "out" / "test-twin").is_dir()


def test_a_stage_may_pass_its_gradient_on_through_a_scalar(check):
    report = check("stages", "fp32")
    assert report["verdict"] == "rounding", describe(report)


@pytest.mark.parametrize("seed", [0, 15, 21])  # past the twin's limits: never; at once; only when lifted to fp32
def test_unseeded_noise_is_neither_rounding_nor_a_bug(check, seed):
    report = check("copied", "fp32", both=f"unseen-noise {seed}")
    assert report["verdict"] in ("inconclusive", "setup"), describe(report)


def test_watched_runs_that_clip_from_the_start_agree(launcher, tmp_path):
    for ranks in (1, 2):
        command = [*launcher(ranks), PROGRAM, "copied", "fp32", "clip"]
        subprocess.run([SHARDCHECK, "record", "-o", tmp_path / str(ranks), "--", *command], check=True)
    assert subprocess.run([SHARDCHECK, "compare", tmp_path / "1", tmp_path / "2"], check=False).returncode == 0


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_shifted_logits_do_not_draw_the_blame(check, precision):
    report = check("stacked", precision, test="shifted fault")
    assert report["verdict"] == "bug", describe(report)
    assert report["findings"][0]["phase"] in ("backward", "grad"), describe(report)


def test_noise_in_the_loss_hides_no_fault_in_the_forward(check):
    report = check("bare", "fp32", both="noise", test="fault")
    assert report["verdict"] == "bug", describe(report)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_clip_by_value_before_the_sum_is_a_bug(check, precision):
    report = check("copied", precision, both="clip-by-value", test="clips-first")
    assert (report["verdict"], report["findings"][0]["phase"]) == ("bug", "norm"), describe(report)


def test_another_bound_is_a_set_up_difference(check):
    report = check("copied", "fp32", both="clip-by-value", test="other-bound")
    assert (report["verdict"], report["findings"][0]["kind"]) == ("setup", "hidden_default"), describe(report)


def test_a_clamp_by_hand_is_not_passed_as_noise(check):
    report = check("copied", "fp32", both="clamp")
    assert (report["verdict"], report["findings"][0]["step"]) == ("inconclusive", 3), describe(report)


@pytest.mark.parametrize("full_megabytes", ["100", "0"])
def test_gradients_that_are_carried_into_the_last_step_show(check, full_megabytes, monkeypatch):
    monkeypatch.setenv("SHARDCHECK_FULL_MB", full_megabytes)
    report = check("bare", "bf16", test="uncleared-once")
    assert (report["verdict"], report["findings"][0]["step"]) == ("bug", 3), describe(report)
