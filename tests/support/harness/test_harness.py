"""The fork server must pass for real processes, and the grader must tell wrong answers from right ones."""

import os
import subprocess
import sys

import pytest

from . import launchers
from .case import Shape
from .cases import BY_ID
from .run import grade


def script(folder, text):
    (folder / "script.py").write_text(text)
    return str(folder / "script.py")


def test_forked_ranks_compute_what_torchrun_does(launcher, tmp_path):
    run = BY_ID["gpt-tp2-healthy"].test
    for name, launch in (("forked", launcher), ("real", launchers.torchrun)):
        subprocess.run(run.command(launch, "--results", name), cwd=tmp_path, check=True, timeout=120)
    assert (tmp_path / "forked").read_text() == (tmp_path / "real").read_text()


# Linux may list a thread for a moment after it was joined.
WAIT_FOR_GLOO = """
import atexit, os, subprocess, time

@atexit.register
def wait():
    while not subprocess.call(f"grep -qs gloo /proc/{os.getpid()}/task/*/comm", shell=True):
        time.sleep(0.1)
    print("alone")
"""


def test_no_thread_of_gloo_is_left_to_race_with_the_exit(launcher, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WAIT_FOR_GLOO)
    command = BY_ID["gpt-tp2-healthy"].test.command(launcher)
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, text=True, timeout=60)
    assert printed.count("alone") == 2


def test_start_and_exit_are_like_python(launcher, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import atexit; print('start'); atexit.register(print, 'end')")
    path = script(
        tmp_path, "import os, sys; print(__name__, sys.argv[1:], os.getcwd(), os.getenv('RANK')); sys.exit(7)"
    )
    place = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path)}}
    forked, real = (
        subprocess.run([*start, path, "a b"], capture_output=True, check=False, **place)
        for start in (launcher(1), [sys.executable])
    )
    assert (forked.returncode, forked.stdout) == (7, real.stdout)


def test_unseeded_runs_differ(launcher, tmp_path):
    command = [*launcher(1), script(tmp_path, "import torch; print(torch.rand(4).tolist())")]
    assert subprocess.check_output(command) != subprocess.check_output(command)


def test_a_failing_rank_ends_the_others(launcher, tmp_path):
    path = script(tmp_path, "import os, time; time.sleep(600 * int(os.environ['RANK'])); raise ValueError('why')")
    done = subprocess.run([*launcher(2), path], capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 1
    assert "ValueError: why" in done.stderr


def test_ranks_end_with_their_client(launcher, tmp_path):
    path = script(tmp_path, "import time; print(flush=True); time.sleep(600)")
    with subprocess.Popen([*launcher(2), path], stdout=subprocess.PIPE) as client:
        assert client.stdout.readline()
        client.kill()
        client.communicate(timeout=60)  # the pipe stays open while any rank lives


@pytest.mark.parametrize(
    ("verdict", "change", "outcome"),
    [
        ("bug", {}, "ok"),
        ("rounding", {}, "WRONG VERDICT"),
        ("bug", {"tensor": "layers.1.mlp.up"}, "wrong place"),
        ("bug", {"phase": "forward"}, "wrong place"),
        ("bug", {"kind": "unexplained"}, "wrong kind"),
    ],
)
def test_grade(verdict, change, outcome):
    finding = {"class": "bug", "kind": "input_grad_not_reduced", "phase": "backward", "tensor": "layers.3.mlp.up"}
    report = {"verdict": verdict, "findings": [finding | change], "after_alignment": None}
    assert grade(BY_ID["gpt-tp2-input_grad_not_reduced"], Shape(depth=4), report) == outcome
