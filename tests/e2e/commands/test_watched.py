"""A job under plain `record` is the user's real job."""

import os
import signal
import sys
from pathlib import Path

import pytest

from .tool import ENGINE, PROGRAMS, line, report, run, start, succeed, wait_until

SAVES_ON_SIGNAL = """
import signal, sys, time
got = []
signal.signal(int(sys.argv[1]), lambda *_: got.append(1))
open("ready", "w").close()
while not got: time.sleep(0.01)
time.sleep(float(sys.argv[2]))
open("saved", "w").write(str(len(got)))
"""


def signalled(number, send, seconds=0.5, wrap="{}"):
    command = wrap.format(line(sys.executable, "-c", SAVES_ON_SIGNAL, int(number), seconds))
    with start("record", "-o", "out", "--", command, start_new_session=True) as process:
        wait_until(Path("ready").exists)
        send(process.pid, number)
        process.communicate(timeout=60)
    return Path("saved").read_text()


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGUSR2", "SIGQUIT", "SIGTERM"])
def test_a_signal_is_passed_on(name):
    assert signalled(signal.Signals[name], os.kill) == "1"


@pytest.mark.parametrize(
    ("name", "handler", "code"),
    [
        ("SIGUSR1", "lambda *_: sys.exit(99)", 99),
        ("SIGTERM", "lambda *_: sys.exit(99)", 99),
        ("SIGTERM", "lambda *_: sys.exit(0)", 0),
        ("SIGTERM", "signal.SIG_DFL", 143),
        ("SIGINT", "signal.default_int_handler", 130),
        ("SIGUSR1", "signal.SIG_DFL", 128 + signal.SIGUSR1),
    ],
)
def test_a_signalled_job_gives_its_own_exit_code(name, handler, code):
    job = f"import signal, sys, time; signal.signal(signal.{name}, {handler}); open('ready', 'w'); time.sleep(60)"
    with start("record", "-o", "out", "--", f"{ENGINE} && exec {line(sys.executable, '-c', job)}") as process:
        wait_until(Path("ready").exists)
        process.send_signal(signal.Signals[name])
        output, _ = process.communicate(timeout=60)
    assert process.returncode == code and ("recorded 1 rank, 3 steps" in output) == (code == 0), output


def test_a_job_that_fails_by_itself_gives_2():
    assert run("record", "-o", "out", "--", "exit 99").returncode == 2


def test_a_signal_to_the_whole_job_comes_once():
    assert signalled(signal.SIGUSR1, os.killpg) == "1"


def test_a_signal_gets_past_a_launch_script():
    assert signalled(signal.SIGTERM, os.kill, wrap="{}; true") == "1"


def test_a_save_after_ctrl_c_is_not_hurried():
    assert signalled(signal.SIGINT, os.killpg, seconds=6) == "1"


def test_nothing_of_ours_stays_in_deepspeeds_file():
    """Accelerate appends its whole environment."""
    Path(".deepspeed_env").write_text("NCCL_DEBUG=INFO\n")
    save = f"env | grep -E '^(PYTHONPATH|LD_PRELOAD|SHARDCHECK_)' >> .deepspeed_env; {ENGINE}"
    succeed("record", "-o", "out", "--", save, env={"PYTHONPATH": "/mine"})
    assert Path(".deepspeed_env").read_text() == "NCCL_DEBUG=INFO\nPYTHONPATH=/mine\n"


@pytest.fixture
def ranks(launcher):
    """programs/tiny.py on two ranks. The fork server's own count of restarts is always 0."""
    return lambda *flags: "TORCHELASTIC_MAX_RESTARTS=3 " + line(*launcher(2), PROGRAMS / "tiny.py", *flags)


@pytest.mark.parametrize("fails_at", [2, 5], ids=["while-recording", "afterwards"])
def test_a_trace_survives_restarts(ranks, fails_at):
    crash = ranks("--each", f"assert step < {fails_at} or rank == 0")
    for _ in range(2):  # the second meets the first one's folders
        done = succeed("record", "-o", "out", "--", f"{crash}; {crash}; {ranks()}")
        assert ("its last start" in done.stderr) == (fails_at == 2)
        assert report("show", "out")["steps"] == 3


def test_a_replica_watch_goes_on_after_a_real_restart():
    fault = "again = os.environ['TORCHELASTIC_RESTART_COUNT'] == '1'; assert again or step < 3 or rank == 0"
    fault += "; model[0].weight.data += again and step == 5 and rank"
    # gloo may read the last start's addresses from torchrun's store, so each start meets in a file of its own.
    Path("job.py").write_text(f"""
import functools, os, runpy, torch.distributed as dist
meeting = "file://" + os.path.abspath("meet" + os.environ["TORCHELASTIC_RESTART_COUNT"])
place = dict(init_method=meeting, rank=int(os.environ["RANK"]), world_size=2)
dist.init_process_group = functools.partial(dist.init_process_group, **place)
runpy.run_path({str(PROGRAMS / "tiny.py")!r})
""")
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1")
    job = (*torchrun, "--max-restarts", 1, "--nproc-per-node", 2, "job.py", "--each", fault)
    found = report("record", "-o", "out", "--watch-replicas", 1, "--", *job)
    assert found["verdict"] == "bug" and "started 2 times" in str(found["notes"])
    assert (found["findings"][0]["tensor"], found["findings"][0]["step"]) == ("0.weight", 5)


def test_a_second_record_in_one_slurm_step_replaces_the_first():
    slurm = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2"}
    runs = [report("record", "-o", "out", "--steps", steps, "--", ENGINE, env=slurm) for steps in (3, 2, 1)]
    assert [found["steps"] for found in runs] == [3, 2, 1] and len({found["run"] for found in runs}) == 3


@pytest.mark.parametrize("hook", ["call", "backward", "step", "loss"])
@pytest.mark.parametrize("call_first", [False, True], ids=["before", "after"])
def test_a_fault_of_ours_ends_the_recording_and_not_the_training(tiny, hook, call_first):
    """A handler raises, before or after it has made the program's own call."""
    fault = f"""
from shardcheck.pytorch import patches
def broken(*args, **options):
    at = next(i for i, value in enumerate(args) if hasattr(value, "__wrapped__"))
    if {call_first}: args[at](*args[at + 1:], **options)
    raise KeyError("planted")
if step == 2: patches.connect({hook}=broken)
"""
    end = ("--after", "print(model[0].weight.sum().item())")
    done = run("record", "-o", "out", "--", tiny("--each", fault, *end))
    assert done.returncode == 2 and "could not be recorded" in done.stderr and "planted" in done.stderr
    assert done.stdout == succeed("-c", tiny(*end), program="sh").stdout
