"""What makes a check cheap: launches that start ahead, the verdict before its refinement, and the budget of disk."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from .tool import ENGINE, ENGINE_FAULTY, ENGINE_TP2, is_running, line, report, run, snapshot, start, wait_until

AHEAD = {"SHARDCHECK_START_AHEAD": "1"}
OUT = Path("shardcheck-out")
# A Python program around the built-in GPT, so that a launch takes milliseconds.
SCRIPT = """
import os, sys, time, socket, shlex
{early}
print("importing in", os.getpid())
from pathlib import Path
print("working")
{late}
os.execvp("sh", ["sh", "-c", sys.argv[1]])
"""
SEE_THE_OTHERS_WAIT = """
logs = [Path("shardcheck-out", name) for name in ("twin1.log", "test.log")]
if sys.argv[2:] and not Path("shardcheck-out/ref/rank0.jsonl").exists():
    while not all("importing" in log.read_text() for log in logs):
        time.sleep(0.01)
    time.sleep(0.1)
    assert not any("working" in log.read_text() for log in logs)
"""


def script(early="", late=""):
    Path("train.py").write_text(SCRIPT.format(early=early, late=late))
    return lambda *words: line(sys.executable, *(("-m", "train") if words[1:] else ("train.py",)), *words)


@pytest.mark.parametrize("level", ["overlay", "landlock", "redirect"])
def test_later_launches_import_beside_the_reference_and_then_wait_in_their_own_guard(level, monkeypatch):
    monkeypatch.setenv("SHARDCHECK_GUARD", level)
    python = script(late=SEE_THE_OTHERS_WAIT + "assert Path('mine').read_text() == 'real'; Path('mine').write_text('')")
    Path("mine").write_text("real")
    before = snapshot(Path())
    verdict = report("check", "--ref", python(ENGINE, "ref"), "--test", python(ENGINE_TP2), "--timeout", 60, env=AHEAD)
    assert verdict["verdict"] == "rounding"
    assert json.loads((OUT / "shardcheck-verdict.json").read_text()) == verdict
    assert {path: state for path, state in snapshot(Path()).items() if OUT not in (path, *path.parents)} == before


def test_launches_that_want_one_socket_while_they_import_take_turns():
    python = script(early=f"held = socket.socket(socket.AF_UNIX); held.bind('\\0shardcheck-test-{os.getpid()}')")
    assert report("check", "--ref", python(ENGINE), "--test", python(ENGINE_TP2), env=AHEAD)["verdict"] == "rounding"


def test_those_that_wait_end_with_a_reference_that_fails():
    python = script(late=SEE_THE_OTHERS_WAIT + "sys.exit(' '.join(log.read_text().split()[-1] for log in logs))")
    done = run("check", "--ref", python(ENGINE, "ref"), "--test", python(ENGINE), "--timeout", 60, env=AHEAD)
    waited = (OUT / "ref.log").read_text().splitlines()[-1].split()
    assert done.returncode == 2
    assert len(waited) == 2
    assert not any(is_running(int(pid)) for pid in waited)
    assert not list(OUT.glob("t*"))


@pytest.mark.parametrize("flags", [("--allow-write", "made"), ("--no-guard",)])
def test_a_launch_that_may_really_write_ends_before_the_next_starts(flags):
    python = script(early="print('found', os.path.exists('made/data'))", late="Path('made/data').touch()")
    Path("made").mkdir()
    report("check", "--ref", python(ENGINE), "--test", python(ENGINE), *flags, env=AHEAD)
    assert all("found True" in (OUT / name).read_text() for name in ("twin1.log", "test.log"))


def test_an_interrupted_closer_look_keeps_the_verdict():
    hangs_later = f"if [ -d {OUT}/ref-for-test-closer ]; then echo hanging; sleep 1000; fi; {ENGINE}"
    flags = "--trace", "sketch", "--json", "--junit", "report.xml"
    with Path("progress").open("w") as progress:
        check = start("check", "--ref", hangs_later, "--test", ENGINE_FAULTY, *flags, stderr=progress)
    log = OUT / "ref-for-test-closer.log"
    wait_until(lambda: log.exists() and "hanging" in log.read_text())
    saved = json.loads((OUT / "shardcheck-verdict.json").read_text())
    assert saved["verdict"] == "bug"
    assert f"BUG: {saved['summary']}" in Path("progress").read_text()
    assert "<failure" in Path("report.xml").read_text()
    check.send_signal(signal.SIGINT)
    final = json.loads(check.communicate()[0])
    assert check.returncode == 1
    assert final["findings"] == saved["findings"]
    assert "have not finished" in str(final["notes"])


@pytest.mark.parametrize("command", ["check", "record"])
def test_activations_count_against_the_budget(command):
    """The weights alone would fit."""
    engine = f"{ENGINE} --seq-length 256 --max-position-embeddings 256 --micro-batch-size 4 --global-batch-size 4"
    words = ("--ref", engine, "--test", engine) if command == "check" else ("--steer", "--", engine)
    sizes = {}
    for megabytes in (1024, 8):
        done = run(command, "-o", megabytes, *words, env={"SHARDCHECK_FULL_MB": str(megabytes)})
        assert done.returncode == 0, done.stderr
        assert ("again, with sketches" in done.stderr) == (megabytes == 8)
        sizes[megabytes] = sum(path.stat().st_size for path in Path(str(megabytes)).rglob("rank0.*"))
    assert sizes[8] < 8 << 20 < sizes[1024]


def test_a_trace_with_too_many_files_to_map_is_still_verified():
    report("check", "--ref", ENGINE, "--test", ENGINE_TP2)
    damaged = OUT / "test" / "rank1.step2.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"\1\2\3\4")
    failure = report("compare", OUT, OUT / "test", env={"SHARDCHECK_MAX_FILES": "0"})["failure"]
    assert "do not match their hash" in failure["message"]
