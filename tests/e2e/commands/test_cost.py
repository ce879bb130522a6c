"""What makes a check cheap: launches that start ahead, the verdict before its refinement, and the budget of disk."""

import gc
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


TRAINER = """
import gc, json, os, sys, time
from pathlib import Path
print("importing in", os.getpid())
import torch
plan = json.loads(Path(os.environ["SHARDCHECK_PLAN"]).read_text())
def log(name): return Path("shardcheck-out", name + ".log").read_text()
def await_line(name, text):
    while text not in log(name): time.sleep(0.01)
{before}
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
print("training with", gc.get_threshold())
for step in range({steps}):
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    print("stepped with", gc.get_threshold())
"""


def check_trainer(before, env, steps=10):
    Path("train.py").write_text(TRAINER.format(before=before, steps=steps))
    command = line(sys.executable, "train.py")
    assert report("check", "--ref", command, "--test", command, "--timeout", 90, env=env)["verdict"] == "rounding"
    return {name: (OUT / f"{name}.log").read_text() for name in ("ref", "twin1", "test")}


@pytest.mark.parametrize("steps", [10, 3])
def test_a_test_trains_beside_a_light_twin_and_is_not_launched_again(steps):
    twin_lingers = "if plan['twin']: await_line('test', 'stepped'); time.sleep(2); print(log('test'))"
    logs = check_trainer(twin_lingers, AHEAD, steps)
    assert logs["test"].splitlines()[0] + "\n" in logs["twin1"]


@pytest.mark.parametrize(
    "cause", [{"MASTER_PORT": "29500"}, {"OMP_WAIT_POLICY": "ACTIVE"}, {"SHARDCHECK_FULL_MB": "0"}], ids=",".join
)
def test_a_test_waits_for_a_twin_that_may_need_a_port_the_cores_or_much_memory(cause):
    check_trainer("if plan['twin']: time.sleep(2); assert 'training' not in log('test')", AHEAD | cause)


def test_on_two_cores_the_test_imports_only_once_the_reference_trains():
    if os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") < 16e9:
        pytest.skip("launches do not start ahead with little memory")
    before = "if not plan['reference']: await_line('twin1', 'importing'); assert not log('test')"
    check_trainer(before, {"SHARDCHECK_THREADS": "2", "SHARDCHECK_START_AHEAD": ""})


@pytest.mark.parametrize("own", [None, (500, 5, 50)])
def test_a_program_trains_with_its_own_thresholds_of_garbage_collection(own):
    logs = check_trainer(f"gc.set_threshold(*{own})" if own else "", AHEAD)
    expected = own or gc.get_threshold()
    assert f"stepped with {expected}" in logs["test"]
    assert (f"training with {expected}" in logs["test"]) == bool(own)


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
