"""Cached decoding, ONNX Runtime and llama.cpp against transformers, healthy and with planted faults.

Needs onnx, onnxruntime and gguf, `llama-server` on PATH, and 8 GB of disk. Exits 1 if an answer is wrong.
"""

import argparse
import contextlib
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import snapshot_download

ROOT = Path(__file__).resolve().parents[2]
SHARDCHECK, EXAMPLES = ROOT / "build" / "shardcheck", ROOT / "examples" / "inference"
BF16, LAYER = "--dtype bfloat16", "model.layers.0.self_attn"

# Name, the reference's flags, the engine, its flags, and the answer: verdict, kind, layer and position.
# The first token that decode.py and session.py decode is at position 7 of the shortest text.
CASES = [
    ("cache", "", "decode", "--cache", ("rounding",)),
    ("cache_bf16_eager", BF16, "decode", f"--cache --attention eager {BF16}", ("rounding",)),
    ("cache_bf16_against_fp32", "", "decode", f"--cache {BF16}", ("setup>rounding",)),
    ("cache_positions", "", "decode", "--cache --fault positions", ("bug", "token_positions", LAYER, 7)),
    ("cache_positions_bf16", BF16, "decode", f"--cache --fault positions {BF16}", ("bug", "token_positions", LAYER, 7)),
    ("onnx", "", "onnx", "", ("rounding",)),
    ("onnx_positions", "", "onnx", "--fault positions", ("bug", "token_positions", LAYER, 7)),
    ("onnx_rotary", "", "onnx rotary", "", ("bug", "rotary_layout", LAYER, 1)),
    ("llama_fp32", "--dtype fp32", "llama float32", "-ctk f32 -ctv f32 -fa off", ("rounding",)),
    ("llama_fp16_cache", "", "llama float32", "", ("rounding",)),
    ("llama_fp16", "", "llama float16", "", ("rounding",)),
    (
        "llama_unpermuted",
        "--dtype fp16",
        "llama float16 unpermuted",
        "",
        ("bug", "rotary_layout", "LlamaForCausalLM", 1),
    ),
]


def python(script, *words):
    return shlex.join(["python", str(script), *map(str, words)])


def made(path, command):
    if not path.exists():
        subprocess.run(command, shell=True, check=True, capture_output=True)
    return path


@contextlib.contextmanager
def llama_server(file, flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = file.with_suffix(".log")
    words = ["llama-server", "-m", file, "--host", "127.0.0.1", "--port", str(port), "--offline", "-c", "512"]
    with log.open("w") as output:
        server = subprocess.Popen([*words, "-t", "1", "-np", "1", *flags.split()], stdout=output, stderr=output)
    try:
        while "listening on" not in log.read_text():
            if server.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait()


def shardcheck(*words):
    return json.loads(subprocess.run([SHARDCHECK, *words, "--json"], capture_output=True, text=True).stdout)


def judge(model, work, ref_flags, engine, flags):
    kind, *variant = engine.split()
    path, output = work / engine.replace(" ", "-"), ["-o", work / "out"]
    if kind == "llama":
        file = made(path, python(Path(__file__).with_name("to_gguf.py"), model, path, *variant))
        with llama_server(file, flags) as address:
            return shardcheck("server", "--model", model, address, "--python", "python", *ref_flags.split(), *output)
    test = python(EXAMPLES / "decode.py", model, *flags.split())
    if kind == "onnx":
        made(path, python(EXAMPLES / "export.py", model, path, *(f"--fault={fault}" for fault in variant)))
        test = python(EXAMPLES / "session.py", path, *flags.split())
    return shardcheck(
        "check", "--ref", python(EXAMPLES / "decode.py", model, *ref_flags.split()), "--test", test, *output
    )


def answer_of(report):
    if report.get("verdict") == "bug":
        first = report["findings"][0]
        return "bug", first["kind"], first["tensor"], first.get("token", {}).get("position")
    return (">".join(part.get("verdict", "error") for part in (report, report.get("after_alignment")) if part),)


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.ports", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the converted models and the reports")
    args = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    model = snapshot_download(args.model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    wrong = 0
    with tempfile.TemporaryDirectory() as scratch:
        work = args.keep or Path(scratch)
        work.mkdir(exist_ok=True)
        for name, *case, expected in (case for case in CASES if re.search(args.pattern, case[0])):
            report = judge(model, work, *case)
            (work / f"{name}.json").write_text(json.dumps(report, indent=1))
            answer, last = answer_of(report), report.get("after_alignment") or report
            wrong += answer != expected
            print(name, *answer, "" if answer == expected else f"WRONG: expected {expected}", flush=True)
            lines = [
                f"error {f['error']:.1e}, limit {f['limit']:.1e}" for f in last.get("findings", [])[:1] if f["error"]
            ]
            lines += [f"{f['label']}: {f['text']}" for f in last.get("facts", []) if f["label"] != "guard"]
            print(*(f"    {line}\n" for line in lines or [report]), sep="", end="", flush=True)
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
