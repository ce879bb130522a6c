from pathlib import Path

import pytest

from tests.support.harness.run import describe

PROGRAM = str(Path(__file__).with_name("updates.py"))


@pytest.mark.parametrize(
    ("both", "test", "verdict", "phase"),
    [
        ("StochasticAdamW bf16 1e-4", "", "rounding", None),
        ("StochasticAdamW bf16 1e-3 default-generator", "", "rounding", None),
        ("StochasticAdamW bf16 1e-4", "own-seed", "bug", "update"),
        ("QuantisedAdamW fp32 1e-3", "", "rounding", None),
        ("QuantisedAdamW fp32 1e-3", "long-step", "bug", "update"),
        ("Langevin fp32 1e-3", "", "inconclusive", "update"),
    ],
)
def test_an_inexact_update(check, both, test, verdict, phase):
    report = check(both=both, test=test)
    assert report.get("verdict") == verdict, describe(report)
    if phase:
        assert report["findings"][0]["phase"] == phase
    else:
        assert any("could hide" in note for note in report["notes"])


@pytest.mark.parametrize(("test", "verdict"), [("", "rounding"), ("long-step", "bug")])
def test_muon_is_no_adam_for_having_it_in_its_name(check, test, verdict):
    report = check(both="MuonWithAuxAdam fp32 1e-2", test=test)
    assert report.get("verdict") == verdict, describe(report)
