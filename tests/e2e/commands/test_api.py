"""The Python API."""

import json
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import shardcheck

from .tool import ENGINE, ENGINE_FAULTY, ENGINE_TP2, PROGRAMS, ROOT, is_running, report, succeed, wait_until


def test_check_and_compare_give_the_commands_verdict():
    lines = []
    verdict = shardcheck.check(ENGINE, ENGINE_FAULTY, steps=2, output=Path("out"), progress=lines.append)
    expected = report("compare", "out/ref", "out/test", "--twin", "out/twin1")
    cause = verdict.findings[0]
    assert (verdict.verdict, cause.kind, cause.phase) == ("bug", "input_grad_not_reduced", "backward")
    assert (cause.tensor, cause.error) == (expected["findings"][0]["tensor"], expected["findings"][0]["error"])
    assert lines[0].startswith("3 launches of 2 steps") and json.loads(verdict.report("json"))["test"] == ENGINE_FAULTY
    assert shardcheck.compare("out/ref", "out/test", twins=["out/twin1"]) == pickle.loads(pickle.dumps(verdict))


def test_the_assertion_passes_only_rounding():
    shardcheck.assert_same_job(shardcheck.check(ENGINE, ENGINE_TP2))
    assert os.listdir() == []
    faulty = shardcheck.check(ENGINE, ENGINE_FAULTY)
    assert not faulty
    with pytest.raises(AssertionError, match=r"(?s)^BUG: .*next"):
        shardcheck.assert_same_job(faulty, allow_setup=True)


def test_a_set_up_difference_passes_only_where_it_is_allowed_and_looked_behind(tiny):
    other = tiny("--before", "optimizer.param_groups[0]['lr'] = 0.2")
    verdict = shardcheck.check(tiny(), other, output="out")
    shardcheck.assert_same_job(verdict, allow_setup=True)
    for refused, allow_setup in ((verdict, False), (shardcheck.check(Path("out"), other, pin=False), True)):
        with pytest.raises(AssertionError, match=r"^SETUP"):
            shardcheck.assert_same_job(refused, allow_setup=allow_setup)


def test_logs():
    for name, command in (("ref.log", ENGINE), ("test.log", ENGINE_TP2)):
        succeed("-c", f"{command} > {name}", program="sh")
    verdict = shardcheck.logs("ref.log", Path("test.log"), precision="fp32")
    assert verdict.evidence == "logs" and verdict.summary == report("logs", "ref.log", "test.log")["summary"]
    Path("both.csv").write_text("step,ref_loss,tp2_loss\n1,9.1201,18.2402\n2,8.7502,17.5004\n")
    assert "2 times" in shardcheck.logs("both.csv").summary


def test_a_failure_is_an_exception_with_the_commands_output():
    with pytest.raises(shardcheck.Error, match=r"(?s)exit code 3.*a b\n.*help: ") as caught:
        shardcheck.check(["sh", "-c", "echo 'a b'; exit 3"], ENGINE)
    assert caught.value.excerpt == "a b"


def test_ctrl_c_reaches_the_caller_and_stops_the_command():
    code = "import shardcheck, signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
    code += "shardcheck.check('echo $$ > pid; exec sleep 200', 'true', allow_write=['.'])"
    environment = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    with subprocess.Popen([sys.executable, "-c", code], env=environment, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: os.path.exists("pid") and Path("pid").read_text())
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate(timeout=60)[1]
    assert not is_running(Path("pid").read_text().strip())


def test_tap_does_nothing_outside_a_recorded_run():
    assert shardcheck.tap("anything", marker := object()) is marker


def test_aligned_arrays_are_the_whole_tensors(launcher):
    draw = np.random.default_rng(0)
    up, down, x = (draw.normal(size=shape).astype(np.float32) for shape in ((16, 8), (8, 16), (5, 8)))
    torch.save({"up": torch.tensor(up), "down": torch.tensor(down), "x": torch.tensor(x)}, "start.pt")
    for name, ranks in (("ref", 1), ("test", 2)):
        succeed("record", "-o", name, "--", *launcher(ranks), PROGRAMS / "two_layers.py")
    squashed = np.tanh(x @ up.T)
    y = squashed @ down.T
    up_gradient = (2 * y @ down * (1 - squashed**2)).T @ x
    expected = {
        "init": {"up.weight": up, "down.weight": down},
        "forward": {"up": x @ up.T, "squashed": squashed, "down": y},
        "backward": {"squashed": 2 * y @ down},
        "grad": {"up.weight": up_gradient, "down.weight": 2 * y.T @ squashed},
        "update": {"up.weight": up - 0.1 * up_gradient},
    }
    for phase, tensors in expected.items():
        found = shardcheck.aligned("ref", "test", phase)
        for name, values in tensors.items():
            for side in found[name]:
                np.testing.assert_allclose(side, values, rtol=1e-4, atol=1e-3, err_msg=f"{phase} of {name}")
    with pytest.raises(shardcheck.Error, match="no step 2"):
        shardcheck.aligned("ref", "test", step=2)
