"""Commands that fail, hang or are interrupted, and the output folder."""

import os
import resource
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

from .tool import (
    ENGINE,
    ENGINE_FAULTY,
    ENGINE_TP2,
    PROGRAMS,
    SHARDCHECK,
    failure,
    is_running,
    line,
    report,
    run,
    snapshot,
    start,
    succeed,
    wait_until,
)

# A child in a session of its own, as torchrun's ranks are. Both ignore polite signals.
STUBBORN = """
import os, signal, time
for number in (signal.SIGINT, signal.SIGTERM): signal.signal(number, signal.SIG_IGN)
if os.fork() == 0: os.setsid()
print("process", os.getpid())
time.sleep(300)
"""


def check(ref, test=ENGINE):
    return "check", "--ref", ref, "--test", test, "-o", "out"


def stubborn_processes():
    log = Path("out/ref.log")
    return [int(word) for word in log.read_text().replace("process", " ").split()] if log.exists() else []


@pytest.mark.parametrize(
    ("command", "message", "hint", "output"),
    [
        ("echo first; echo last words >&2; exit 7", "exit code 7", "run it alone", "first\nlast words"),
        ("no-such-program", "exit code 127", "PATH", "no-such-program"),
        ("kill -KILL $$", "signal 9", "memory", ""),
        ("echo done", "no Python process loaded", "PYTHONPATH", "done"),
        (line(sys.executable, "-I", "-c", "print(1)"), "no Python process loaded", "`-I`", "1"),
        ("PYTHONPATH=. " + line(sys.executable, "-c", "pass"), "never imported PyTorch", "trains a", ""),
        (line(sys.executable, "-c", "pass"), "never imported PyTorch", "trains a PyTorch model", ""),
    ],
    ids=["exit", "missing", "killed", "no-python", "isolated", "path-replaced", "no-torch"],
)
def test_a_command_that_records_nothing(command, message, hint, output):
    found = failure(*check(command))
    assert "the reference" in found["message"] and message in found["message"]
    assert hint in found["hint"] and output in found.get("excerpt", "")


def test_a_program_that_calls_no_module(tiny):
    assert "called no module" in failure(*check(tiny("--steps", 0)))["message"]


def test_a_rank_that_raises_is_quoted_and_not_its_launcher(tiny):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    test = line(*torchrun, "--nproc-per-node", 2, PROGRAMS / "tiny.py", "--each", "assert rank == 0, 'bad shard'")
    found = failure(*check(tiny(), test), "--twins", 0)
    assert "the test failed" in found["message"] and "AssertionError: bad shard" in found["excerpt"]


def test_a_hang_ends_at_the_timeout_with_every_process():
    found = failure(*check(line(sys.executable, "-c", STUBBORN)), "--timeout", 2)
    assert "timed out" in found["message"] and "process" in found["excerpt"]
    assert len(stubborn_processes()) == 2 and not any(map(is_running, stubborn_processes()))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_no_child_outlives_an_interrupted_check(number):
    with start(*check(line(sys.executable, "-c", STUBBORN)), start_new_session=True) as process:
        wait_until(lambda: len(stubborn_processes()) == 2)
        assert "another shardcheck is using" in failure(*check(ENGINE))["message"]
        os.killpg(process.pid, number)
        process.communicate(timeout=60)
    assert process.returncode == (130 if number == signal.SIGINT else -number)
    assert not any(map(is_running, stubborn_processes()))
    assert not Path("out/.shardcheck/scratch").exists()


def test_a_script_may_kill_its_own_process_group():
    assert "signal 15" in failure(*check("kill 0"), start_new_session=True)["message"]


def test_an_existing_sitecustomize_still_runs(tmp_path, tiny):
    Path("sitecustomize.py").write_text("marker = 'the site was here'")
    command = tiny("--after", "import sitecustomize; print(sitecustomize.marker)")
    assert (
        "the site was here" in succeed("record", "-o", "out", "--", command, env={"PYTHONPATH": str(tmp_path)}).stdout
    )


def test_launches_are_announced_and_a_short_reference_is_repeated(tiny):
    done = succeed(*check(tiny("--steps", 2), tiny("--steps", 2, ranks=2)), "--twins", 2)
    assert done.stderr.startswith("4 launches of 3 steps") and "[5/5] the test" in done.stderr
    assert [report("show", f"out/{name}")["steps"] for name in ("ref", "twin1", "twin2", "test")] == [2] * 4


def test_a_full_disk_is_named(tiny):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    succeed(*check(ENGINE))  # so that the runtime, which is larger than the limit, is there
    assert "disk is full" in str(failure(*check(ENGINE), preexec_fn=limit_files))
    assert "failure" in report("show", "out/ref")


def test_a_foreign_folder_is_left_alone(tmp_path):
    Path("out/ref").mkdir(parents=True)
    Path("out/ref/rank0.jsonl").write_text("precious")
    before = snapshot(tmp_path)
    for words in (check(ENGINE), ("record", "-o", "out", "--", ENGINE)):
        assert "did not make" in failure(*words)["message"]
    assert snapshot(tmp_path) == before


def test_nothing_stale_is_reused_and_nothing_foreign_is_removed():
    succeed(*check(ENGINE, ENGINE_TP2), "--twins", 2)
    for path in ("out/notes.txt", "out/test/notes.txt"):
        Path(path).write_text("mine")
    assert "recorded nothing" in failure(*check(ENGINE, "true"))["message"]
    assert os.listdir("out/test") == ["notes.txt"] and Path("out/notes.txt").exists()
    assert not Path("out/twin2").exists()


def test_several_tests_meet_one_stored_reference():
    first = report(*check(ENGINE, ENGINE_TP2), "--test", ENGINE_FAULTY)
    assert first["verdict"] == "bug" and [test["verdict"] for test in first["tests"]] == ["rounding", "bug"]
    stored = snapshot(Path("out/ref")), snapshot(Path("out/twin1"))
    for folder in ("out", "elsewhere"):
        again = run("check", "--ref", "out", "--test", ENGINE_FAULTY, "-o", folder)
        assert again.returncode == 1 and again.stderr.startswith("1 launch of")
    assert (snapshot(Path("out/ref")), snapshot(Path("out/twin1"))) == stored
    assert report("compare", "out", "elsewhere/test")["findings"] == first["findings"]


def test_steered_records_give_the_verdict_of_check():
    succeed("record", "-o", "ref", "--steer", "--steps", 2, "--", ENGINE)
    succeed("record", "-o", "twin", "--steer", "--ref", "ref", "--twin", 1, "--", ENGINE)
    for command, verdict in ((ENGINE_TP2, "rounding"), (ENGINE_FAULTY, "bug")):
        assert report("record", "-o", "test", "--steer", "--ref", "ref", "--", command)["steps"] == 2
        assert report("compare", "ref", "test", "--twin", "twin")["verdict"] == verdict
    assert "would replace it" in failure("record", "-o", "ref", "--steer", "--ref", "ref", "--", ENGINE)["message"]


def test_killing_record_at_any_moment_leaves_no_partial_trace_that_passes():
    words = ("--steps", 20, "--", f"{ENGINE_TP2} --train-iters 20")
    started = time.monotonic()
    succeed("record", "-o", "whole", *words)
    duration, whole, cut = time.monotonic() - started, report("show", "whole", "--tensors"), 0
    for moment in range(12):
        with start("record", "-o", f"out{moment}", *words) as process:
            if moment % 2:
                time.sleep(duration * moment / 12)
            else:
                wait_until(Path(f"out{moment}/rank0.step{moment + 1}.safetensors").exists)
            process.kill()
            process.communicate(timeout=60)
        left = report("show", f"out{moment}", "--tensors")
        cut += "failure" in left
        assert "failure" in left or left["ranks"] == whole["ranks"]
    assert cut >= 4


def test_a_script_may_run_other_programs_around_its_training(launcher, tiny):
    Path("other.py").write_text("import torch; print('the other ran')")
    other = line(*launcher(1), "other.py")
    done = succeed("record", "-o", "out", "--steer", "--", f"{other} && {tiny()} && {other}")
    assert done.stdout.count("the other ran") == 1 and report("show", "out")["steps"] == 3


def test_a_small_disk_brings_a_warning_and_then_an_error():
    """On a file system of our own, where the system lets us mount one."""
    succeed(*check(ENGINE), "-o", "measured")
    runtime, trace = (
        sum(path.stat().st_size for path in Path("measured", part).rglob("*")) for part in (".shardcheck", "ref")
    )
    Path("out").mkdir()
    mount = f"mount -t tmpfs -o size={runtime + 2**19 + 3 * trace // 2} none out"
    if not shutil.which("unshare") or run("-rm", "sh", "-c", mount, program="unshare").returncode:
        pytest.skip("this system gives no private mounts")
    done = run("-rm", "sh", "-c", f"{mount} && {line(SHARDCHECK, *check(ENGINE))}", program="unshare")
    assert done.returncode == 2 and done.stderr.index("warning: the traces may need") < done.stderr.index(
        "disk is full"
    )
