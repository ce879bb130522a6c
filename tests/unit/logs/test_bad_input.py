"""Input that is no log, or a hostile one, gets a clear message, and nothing in it reaches the terminal."""

import gzip
import random

import pytest

from tests.unit.logs.support import curve, judge, megatron, read, refusal, run, table

TRACEBACK = """[rank0]: Traceback (most recent call last):
[rank0]:   File "train.py", line 3, in <module>
[rank0]:     raise RuntimeError(message)
[rank0]: {}
Traceback (most recent call last):
torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
"""
BAD = {
    "empty": (lambda: b"", "is empty"),
    "blank": (lambda: b"\n \n", "no training loss"),
    "binary": (lambda: random.Random(0).randbytes(5000), "is binary"),
    "zeros": (lambda: bytes(5000), "is binary"),
    "spreadsheet": (lambda: b"PK\x03\x04" + bytes(100), "save it as CSV"),
    "prose": (lambda: b"the loss is a mean\nloss scale: 1024\n[--type {aux_loss,none}]\n1\n", "--loss-key"),
    "only-validation": (lambda: b"step,val_loss\n1,2.5\n", "`val_loss`"),
    "deepspeed-without-loss": (lambda: b"step=10, skipped=2, lr=[0.0001], mom=[0.9]\n", "no training loss"),
    "crash": (
        lambda: TRACEBACK.format("ValueError: 3 heads").encode(),
        "crashed before it logged a loss: ValueError: 3 heads",
    ),
    "flag": (lambda: b"usage: x\nx.py: error: unrecognized arguments: --a\n", "unrecognized arguments: --a"),
    "bomb": (lambda: gzip.compress(b"\n" * (1 << 20)) * 4000, "limit of 32 MB and 200 times"),
    "corrupt-gzip": (lambda: gzip.compress(b"step 1 loss 2.5\n")[:10] + b"\xff" * 30, "corrupt"),
    "long-line": (lambda: b"step 1 loss 2.5\n" + b"x" * (5 << 20), "limit of 4 MB"),
    "many-settings": (lambda: b"lr=[" * 1_000_000 + b"\n", "no training loss"),
    "nesting": (lambda: b"[" * 100_000, "limit of 64 levels"),
    "nested-line": (lambda: b'{"step": 1, "loss": 2.5}\n' + b'{"a":' * 1000 + b"\n", "limit of 64 levels"),
    "broken-json": (lambda: b'{\n"log_history": [oops]}', "invalid JSON"),
}


@pytest.mark.parametrize("name", BAD)
def test_refusal_names_the_file_and_the_cause(name, save):
    make, cause = BAD[name]
    path = save(make())
    message = refusal(path, save(table(curve())))
    assert cause in message and str(path) in message


def test_wrong_calls(save, tmp_path):
    log = save(table(curve(10)))
    assert "no step in common" in refusal(log, save(table(curve(20)[10:])))
    assert "No such file" in refusal(log, tmp_path / "absent")
    assert "bf16" in refusal(log, log, "--precision", "half")
    assert "one or two logs" in refusal(log, log, log)
    assert "standard input" in refusal("-", "-", stdin=b"")
    assert "overwrite" in refusal(log, log, "--csv", log)
    assert log.read_text() == table(curve(10))


def test_a_crash_after_some_steps_is_quoted_and_is_not_rounding(save):
    ref = save(megatron(curve()))
    verdict = judge(ref, save(megatron(curve(9)) + TRACEBACK.format("torch.OutOfMemoryError: CUDA out of memory")))
    assert verdict["verdict"] == "inconclusive" and "CUDA out of memory" in verdict["summary"]
    assert (
        judge(ref, save(megatron(curve(9)) + TRACEBACK.format("RuntimeError: found NaN in local grad norm")))["verdict"]
        == "bug"
    )
    killed = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-03-01T10:00:00 DUE TO TIME LIMIT ***\n"
    assert judge(ref, save(megatron(curve(9)) + killed))["verdict"] == "rounding"
    assert judge(ref, save("ImportError: no apex\n" + megatron(curve(9))))["verdict"] == "rounding"


@pytest.mark.parametrize(
    "line",
    [
        "Segmentation fault (core dumped)",
        "Bus error",
        "KeyboardInterrupt",
        "Exception: no",
        "Detected 1 oom-kill event",
        "AssertionError",
    ],
)
def test_each_kind_of_last_line_is_found(line, save):
    for text in megatron(curve(3)), table(curve(3)):
        assert read(save(f"{text}timers (ms): 1.0\n{line}\n"))["crash"] in line


def test_an_error_rate_is_no_crash(save):
    assert read(save("step 1 loss 2.5\nstep 2 loss 2.25\ntest error: 0.05\n"))["crash"] is None


def test_secrets_and_control_characters_are_never_echoed(save):
    ref = save(megatron(curve(), own_hunter1="a", data_path="s3://me:hunter2@a", hub_token="a"))
    crash = TRACEBACK.format(
        "OSError: \x1b]0;hunter3\x07bad \x07 --token hunter4 api_key=hunter5 https://u:hunter6@h \x9b31m"
    )
    shifted = [(k, loss + 0.05, norm) for k, loss, norm in curve(9)]
    test = save(megatron(shifted, own_hunter1="hunter7", data_path="s3://me:hunter8@b", hub_token="hunter9") + crash)
    column = save("step,loss\x1b[31m\x07\u009b\n1,2.5\n")
    for words in [ref, test], [ref, test, "--json"], [test], [test, "--json"], [column], [save(crash)]:
        done = run(*words)
        output = (done.stdout + done.stderr).decode()
        assert output and "hunter" not in output and not {"\x1b", "\x07", "\x9b"} & set(output)
    assert "data_path" in judge(ref, test)["summary"]
