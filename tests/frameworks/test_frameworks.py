"""Frameworks, run for real. SHARDCHECK_ALL_FRAMEWORKS=1 adds the rest of the table in docs/capture.md."""

import functools
import json
import os
import re
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parent / "programs"
SHARDCHECK = Path(__file__).resolve().parents[2] / "build" / "shardcheck"
EVERYTHING = bool(os.environ.get("SHARDCHECK_ALL_FRAMEWORKS"))


@dataclass(frozen=True)
class Pair:
    test: str
    ref: str
    bf16_ref: str  # if the same job needs another reference in bf16
    phases: tuple[str, ...]  # where the fault may be placed
    tensor: str | None = None
    finest: str = "--precision fp64"  # the flags that prove its labels
    tolerance: float = 1e-12


# DeepSpeed's master weights, FSDP1's norm and the Trainer's loss are fp32. Clipping would hide DeepSpeed's fault.
ZERO = {"phases": ("loss", "grad"), "finest": "--clip 100", "tolerance": 1e-6}
FSDP1 = {
    "ref": "plain.py --one-group",
    "bf16_ref": "with_fsdp1.py",
    "phases": ("norm",),
    "finest": "",
    "tolerance": 1e-6,
}
PAIRS = {
    "trainer": Pair("with_trainer.py", "with_trainer.py", "", ("loss", "backward", "grad"), tolerance=1e-6),
    "accelerate": Pair("with_accelerate.py", "plain.py", "plain.py --autocast", ("grad",)),
    **{f"zero{n}": Pair(f"with_deepspeed.py --stage {n}", "plain.py", "plain.py --masters", **ZERO) for n in (1, 2, 3)},
    "fsdp1": Pair("with_fsdp1.py", **FSDP1),
    "fsdp1-original": Pair("with_fsdp1.py --original-parameters", **FSDP1),
    **{
        f"compile-{where}": Pair(f"with_compile.py --where {where}", "plain.py", "", ("grad",), "head.weight")
        for where in ("model", "blocks", "forward", "step")
    },
    "inductor": Pair("with_compile.py --backend inductor", "plain.py", "", ("grad",), "head.weight"),
    "compiled-reference": Pair("with_compile.py", "with_compile.py", "", ("grad",), "head.weight"),
}
# What CI has time for.
QUICK = {
    *((name, "bf16", False) for name in ("trainer", "accelerate", "zero3", "fsdp1", "compile-model")),
    *((name, "fp32", True) for name in ("accelerate", "zero2", "fsdp1-original", "compile-forward")),
}
CASES = [(name, precision, fault) for name in PAIRS for precision in ("fp32", "bf16") for fault in (False, True)]


def command(launcher, ranks, words):
    program, *flags = words.split()
    return [*launcher(ranks), str(PROGRAMS / program), *flags]


@pytest.mark.parametrize(("name", "precision", "fault"), [case for case in CASES if EVERYTHING or case in QUICK])
def test_verdict(launcher, tmp_path, name, precision, fault):
    pair = PAIRS[name]
    ref = command(launcher, 1, f"{(precision == 'bf16' and pair.bf16_ref) or pair.ref} --precision {precision}")
    test = command(launcher, 2, f"{pair.test} --precision {precision} {'--fault' if fault else ''}")
    words = [
        SHARDCHECK,
        "check",
        "--ref",
        shlex.join(ref),
        "--test",
        shlex.join(test),
        "-o",
        tmp_path / "out",
        "--json",
    ]
    verdict = json.loads(subprocess.run(words, capture_output=True, text=True, timeout=600).stdout)
    assert verdict.get("verdict") == ("bug" if fault else "rounding"), verdict
    if fault:
        first = verdict["findings"][0]
        assert first["phase"] in pair.phases, first
        assert pair.tensor in (None, first["tensor"]), first
    else:
        assert verdict["coverage"]["parameters"] == 1


@pytest.mark.parametrize("where", ["model", "blocks", "forward", "step"] if EVERYTHING else [])
def test_the_compiled_code_runs_and_is_compiled_once(launcher, tmp_path, where):
    words = command(launcher, 1, f"with_compile.py --where {where}")
    plain, recorded = (
        re.findall(r"graphs compiled: (\d+)", subprocess.check_output([*start, *words], text=True))
        for start in ([], [SHARDCHECK, "record", "-o", tmp_path / "trace", "--"])
    )
    assert int(recorded[0]) > 0
    assert int(recorded[2]) - int(recorded[0]) <= int(plain[2]) - int(plain[0])


def test_capture_breaks_no_compiled_graph(launcher, tmp_path):
    words = command(launcher, 1, "compiled_operators.py")
    run = subprocess.run(
        [SHARDCHECK, "record", "-o", tmp_path / "trace", "--", *words], capture_output=True, text=True, check=False
    )
    assert run.returncode == 0, run.stderr


@functools.cache
def final_loss(launcher, ranks, words):
    output = subprocess.check_output(command(launcher, ranks, words), text=True, timeout=600)
    return float(re.search(r"final loss (\S+)", output)[1])


@pytest.mark.parametrize("name", PAIRS if EVERYTHING else ["accelerate", "fsdp1"])
def test_label(launcher, name):
    """Without shardcheck: a healthy pair trains to the same loss in the finest type, and a faulty one does not."""
    pair = PAIRS[name]
    flags = f"--sgd {pair.finest}"
    expected = final_loss(launcher, 1, f"{pair.ref} {flags}")
    assert final_loss(launcher, 2, f"{pair.test} {flags}") == pytest.approx(expected, rel=pair.tolerance)
    assert final_loss(launcher, 2, f"{pair.test} {flags} --fault") != pytest.approx(expected, rel=1e-5)
