import json
import subprocess

from tests.support.harness.run import SHARDCHECK

SIX = [
    "minimal_single_layer",
    "no_layernorm",
    "linear_attention",
    "vocab_parallel_only",
    "fixed_weights",
    "attention_heads_test",
]
SMALL = ["--vocab-size", "300"]  # padded to 384 rows on one rank and 512 on two


def experiments(*words, code=0, **how):
    command = [SHARDCHECK, "experiments", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False, **how)
    assert done.returncode == code, done.stderr
    return done


def analysis(folder):
    return json.loads((folder / "softmax_tp_analysis.json").read_text())


def gap(result):
    return result["tp_final"] - result["single_final"]


def prose(done):
    return " ".join(done.stdout.split())
