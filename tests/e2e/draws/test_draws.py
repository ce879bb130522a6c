"""Random draws differ by layout. A pinned rerun gives both runs the same ones, so that a bug behind them shows."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support.harness.run import SHARDCHECK, describe

PROGRAM = str(Path(__file__).with_name("program.py"))
REPLAYED, OFF = "the test's own random draws", "dropout and its seeds"


@pytest.fixture
def check(launcher, tmp_path):
    def run(job, *tests, ranks=2):
        ref, others = (shlex.join([*launcher(count), PROGRAM, *job.split()]) for count in (1, ranks))
        command = [SHARDCHECK, "check", "--json", "-o", tmp_path / "out", "--ref", ref]
        command += [word for test in tests for word in ("--test", f"{others} {test}")]
        reports = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
        return reports["tests"] if len(tests) > 1 else [reports]

    return run


@pytest.mark.parametrize(
    ("job", "layout", "how"),
    [
        ("dropout", "--interleave --recompute", REPLAYED),
        ("dropout --bf16", "--accum 2", REPLAYED),
        ("drop_path", "--interleave --recompute", REPLAYED),
        ("layer_drop", "", REPLAYED),
        ("latent", "--interleave", REPLAYED),
        ("policy_scored_later", "--interleave", REPLAYED),
        ("cached_policy", "--interleave", REPLAYED),
        ("two_views", "--accum 2", "sampling of the batches"),
        ("diffusion", "", "sampling of the batches"),
        ("time_first", "--interleave", OFF),
        ("shuffle", "", OFF),
        ("numpy", "--interleave", OFF),
        ("python", "--accum 2", OFF),
        ("numpy_latent", "--interleave", OFF),
        ("mixup", "", OFF),
    ],
)
def test_a_bug_shows_behind_them(check, job, layout, how):
    healthy, faulty = check(job, layout, f"{layout} --fault 1.1")
    behind = healthy["after_alignment"]
    assert (healthy["verdict"], behind["verdict"]) == ("setup", "rounding"), describe(behind)
    assert how in behind["switched_off"]
    assert (faulty["verdict"], faulty["findings"][0]["tensor"]) == ("bug", "blocks.1.up.weight"), describe(faulty)


def test_equal_masks_excuse_nothing(check):
    (report,) = check("dropout", "--fault 1.1", ranks=1)
    assert (report["verdict"], report["after_alignment"]) == ("bug", None), describe(report)


def test_a_replayed_mask_tests_the_dropout_itself(check):
    (report,) = check("drop_path", "--unscaled")
    assert (report["verdict"], report["findings"][0]["tensor"]) == ("bug", "blocks.0"), describe(report)


def test_a_device_context_still_reaches_a_wrapped_function(launcher, tmp_path):
    script = tmp_path / "meta.py"
    script.write_text(
        "import torch\nwith torch.device('meta'):\n    print(torch.randn(1).device, torch.randint(2, (1,)).device)"
    )
    command = [SHARDCHECK, "record", "--steer", "-o", tmp_path / "out", "--", *launcher(1), script]
    assert "meta meta" in subprocess.run(command, capture_output=True, text=True, check=False).stdout
