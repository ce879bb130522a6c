"""Running `shardcheck logs`, and made-up training runs in the formats that it reads."""

import json
import math
import random
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
SHARDCHECK = ROOT / "build" / "shardcheck"
EXIT_CODES = {"rounding": 0, "bug": 1, "setup": 3, "inconclusive": 4}
SHARED = next((up / "shared" / "logs" for up in ROOT.parents[:2] if (up / "shared" / "logs").is_dir()), None)
needs_shared = pytest.mark.skipif(SHARED is None, reason="the sample logs in ../shared/logs are absent")


def run(*words, stdin=None):
    return subprocess.run([SHARDCHECK, "logs", *map(str, words)], input=stdin, capture_output=True, timeout=30)


def read(*words, stdin=None):
    done = run(*words, "--json", stdin=stdin)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def steps(*words, stdin=None):
    return [(step["step"], step["loss"], step["grad_norm"]) for step in read(*words, stdin=stdin)["steps"]]


def judge(*words):
    done = run(*words, "--json")
    verdict = json.loads(done.stdout)
    assert done.returncode == EXIT_CODES[verdict["verdict"]]
    return verdict


def refusal(*words, stdin=None):
    """Return the message and the hint of a call that must fail."""
    done = run(*words, "--json", stdin=stdin)
    assert done.returncode == 2, done.stdout
    failure = json.loads(done.stdout)["failure"]
    return f"{failure['message']} / {failure['hint']}"


def curve(count=60):
    """Return (step, loss, gradient norm) of a run that learns."""
    draw = random.Random(0).gauss
    return [
        (k, 2 + 6.3 * math.exp((1 - k) / 15) + draw(0, 0.02), 1 + 7 / k + draw(0, 0.02)) for k in range(1, count + 1)
    ]


def rounded(rows, noise=1e-4, seed=1):
    """Return the same run under other rounding: a gap that starts at `noise` and grows for 15 steps."""
    draw = random.Random(seed).gauss
    size = [noise * 1.35 ** min(k - 1, 15) for k, _, _ in rows]
    return [(k, loss + draw(0, s), norm * (1 + draw(0, s))) for (k, loss, norm), s in zip(rows, size, strict=True)]


def table(rows):
    return "step,loss,grad_norm\n" + "".join(f"{k},{loss:.7f},{norm:.7f}\n" for k, loss, norm in rows)


ARGUMENTS = {
    "adam_beta2": 0.95,
    "attention_dropout": 0.0,
    "bf16": True,
    "data_parallel_size": 1,
    "data_path": "['/data/a']",
    "global_batch_size": 8,
    "hidden_dropout": 0.0,
    "lr": 0.001,
    "make_vocab_size_divisible_by": 128,
    "micro_batch_size": 8,
    "params_dtype": "torch.bfloat16",
    "pipeline_model_parallel_size": 1,
    "seed": 1234,
    "seq_length": 256,
    "tensor_model_parallel_size": 1,
    "use_cpu_initialization": True,
}


def megatron_line(step, loss, norm, rate=1e-3, skipped=0, stamp="2025-03-01 10:00:00"):
    fields = [f" [{stamp}] iteration {step:8d}/     500", f"consumed samples: {8 * step:12d}"]
    fields += [f"learning rate: {rate:.6E}", "global batch size:     8"]
    fields += [f"lm loss: {loss:.6E}"] if loss is not None and loss > 0 else []
    fields += ["loss scale: 1.0"]
    fields += [f"grad norm: {norm:.3f}"] if norm is not None else []
    return " | ".join([*fields, f"number of skipped iterations: {skipped:3d}", "number of nan iterations:   0 |\n"])


def megatron(rows, padded=4096, **changes):
    arguments = sorted({**ARGUMENTS, **changes}.items())
    return "".join(
        [
            "------------------------ arguments ------------------------\n",
            *(f"  {name} {'.' * (48 - len(name))} {value}\n" for name, value in arguments),
            "-------------------- end of arguments ---------------------\n",
            f" > padded vocab (size: 4000) with {padded - 4000} dummy tokens (new size: {padded})\n",
            *(megatron_line(*row) for row in rows),
        ]
    )
