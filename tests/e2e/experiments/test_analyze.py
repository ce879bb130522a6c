"""`--analyze` on cuts of real logs: Megatron-LM at commit d338252b, on one H100."""

import json
import re
import shutil
from pathlib import Path

import pytest

from .commands import analysis, experiments, gap, prose

NAME = "minimal_single_layer"


@pytest.fixture
def logs(tmp_path):
    return Path(shutil.copytree(Path(__file__).parent / "logs", tmp_path / "logs"))


def analyzed(logs):
    experiments("--analyze", logs.parent)
    return analysis(logs.parent)


def edit(path, pattern, replacement):
    path.write_text(re.sub(pattern, replacement, path.read_text()))


@pytest.mark.parametrize("label", ["lm loss value", "lm loss"])
def test_figures_are_the_validation_losses_or_else_the_training_losses(logs, label):
    if label == "lm loss":
        edit(logs / f"{NAME}_tp.log", r".*validation loss.*\n", "")
    texts = [(logs / f"{NAME}_{side}.log").read_text() for side in ("single", "tp")]
    single, tp = ([float(loss) for loss in re.findall(rf"{label}: (\S+)", text)] for text in texts)
    differences = [abs(b - a) / a for a, b in zip(single, tp, strict=True)]
    result = analyzed(logs)[NAME]
    assert (result["single_final"], result["tp_final"]) == (single[-1], tp[-1])
    assert result["max_rel_diff"] == pytest.approx(max(differences))
    assert result["mean_rel_diff"] == pytest.approx(sum(differences) / len(differences))


def test_a_padded_rerun_explains_the_whole_gap(logs):
    result = analyzed(logs)[NAME]
    assert result["verdict"] == "setup"
    assert (result["causes"]["vocab_padding"], result["causes"]["reduction_order"]) == (gap(result), 0)
    assert "agree in every printed digit" in prose(experiments("--analyze", logs.parent))


def test_without_a_rerun_nothing_is_attributed(logs):
    (logs / f"{NAME}_single_padded.log").unlink()
    result = analyzed(logs)[NAME]
    assert (result["verdict"], result["causes"]) == ("setup", None)
    assert "not the cause" not in prose(experiments("--analyze", logs.parent))


def test_what_a_rerun_leaves_is_not_called_rounding(logs):
    edit(logs / f"{NAME}_tp.log", r"(lm loss(?: value)?): 1\.0", r"\1: 1.1")
    result = analyzed(logs)[NAME]
    assert result["verdict"] == "bug"
    assert (result["causes"]["reduction_order"], result["causes"]["unexplained"]) == (0, pytest.approx(1))


def test_crashed_and_missing_runs_are_reported(logs):
    results = analyzed(logs)
    crashed, missing = results["vocab_parallel_only"], results["no_layernorm"]
    assert (crashed["status"], crashed["single_final"], crashed["verdict"]) == ("crashed", None, "inconclusive")
    assert "ZeroDivisionError" in crashed["problems"][0]
    assert missing["problems"] == ["no_layernorm_single.log is missing", "no_layernorm_tp.log is missing"]
    assert "unrecognized arguments: --layernorm-epsilon" in results["no_layernorm_as_written"]["problems"][0]


@pytest.mark.parametrize("cut", [r"(?s)iteration +8/.*", r".*on test set.*", r"(?s).+"])
def test_a_cut_log_gives_no_figures(logs, cut):
    edit(logs / f"{NAME}_tp.log", cut, "")
    result = analyzed(logs)[NAME]
    assert (result["status"], result["tp_final"]) == ("incomplete", None)


def test_a_loss_that_is_not_finite_stays_valid_json(logs):
    edit(logs / f"{NAME}_tp.log", r"(on test set \| lm loss value:) \S+", r"\1 NAN")
    result = analyzed(logs)[NAME]
    assert (result["tp_final"], result["max_rel_diff"], result["causes"]) == ("nan", "nan", None)


def test_a_bare_folder_of_logs_is_only_read(logs):
    before = sorted(logs.parent.rglob("*"))
    assert json.loads(experiments("--analyze", logs, "--json").stdout)["experiments"][NAME]["status"] == "ok"
    assert sorted(logs.parent.rglob("*")) == before


def test_a_folder_without_logs_is_an_error(tmp_path):
    assert "NAME_single.log" in experiments("--analyze", tmp_path, code=2).stderr
