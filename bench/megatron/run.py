"""Runs `shardcheck check` on a Megatron-LM checkout, in healthy layouts and with planted faults, and grades it.

    python bench/megatron/run.py CHECKOUT [-k REGEX] [-j 4] [-o DIR] [-- MORE MEGATRON FLAGS]

It needs one GPU. `--on-cpu` rehearses without one; give it a smaller model after `--`.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from threading import Semaphore

ROOT = Path(__file__).resolve().parents[2]
COMMON = """--transformer-impl local --no-gradient-accumulation-fusion --no-masked-softmax-fusion
    --no-persist-layer-norm --no-rope-fusion --mock-data --tokenizer-type NullTokenizer --num-workers 0 --seed 1234
    --split 949,50,1 --train-iters 10 --eval-interval 100 --eval-iters 1 --log-interval 1"""
NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"
MODEL = """--num-layers 8 --hidden-size 512 --num-attention-heads 8 --seq-length 128 --max-position-embeddings 128
    --vocab-size 4000 --micro-batch-size 2 --global-batch-size 4 --lr 1e-4 --clip-grad 0.1"""
SAME_START = f"{MODEL} {NO_DROPOUT} --use-cpu-initialization"
LLAMA = "--swiglu --normalization RMSNorm --position-embedding-type rope --group-query-attention --num-query-groups 4"
EXPERTS = "--num-experts 4 --moe-router-topk 2 --swiglu --disable-bias-linear"
# Each reference's flags, and the changes of tests/frameworks/megatron/planted.py that both sides get.
REFERENCES = {
    "minimal_single_layer": (
        f"""--num-layers 1 --hidden-size 64 --num-attention-heads 2 --seq-length 32 --max-position-embeddings 32
        --vocab-size 50256 --micro-batch-size 1 --global-batch-size 1 --attention-softmax-in-fp32 --adam-beta2 0.95
        --weight-decay 0 --clip-grad 100 --lr 1e-10 --min-lr 1e-10 --lr-decay-style constant {NO_DROPOUT}
        --use-cpu-initialization""",
        "",
    ),
    "dropout": (f"{MODEL} --bf16", ""),
    "bf16": (f"{SAME_START} --bf16", ""),
    "gpu_init": (f"{MODEL} {NO_DROPOUT} --bf16", ""),
    "smoothing": (f"{SAME_START} --bf16", "label_smoothing"),
    "llama": (f"{MODEL} {NO_DROPOUT} {LLAMA} --disable-bias-linear --untie-embeddings-and-output-weights --bf16", ""),
    "stages": (f"{MODEL} {NO_DROPOUT} --bf16", ""),
    "experts": (f"{MODEL} {NO_DROPOUT} {EXPERTS} --bf16", "plain_router"),
    "fp16": (f"{SAME_START} --fp16 --initial-loss-scale 1024", ""),
}


@dataclass(frozen=True)
class Case:
    reference: str
    layout: str
    changes: str = ""  # in the test alone
    place: str = ""  # of a bug, as a pattern for "phase tensor"
    flags: str = ""

    @property
    def name(self):
        return re.sub(r"\W+", "-", f"{self.reference} {self.layout.replace(' ', '')} {self.flags} {self.changes} ")[:-1]


SHARDED = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
SPREAD = "--expert-model-parallel-size 2"
# A reference's first case records it, so that one has no changes of its own.
CASES = (
    Case("dropout", "--tp 2"),
    Case("minimal_single_layer", "--tp 2"),
    Case("bf16", "--tp 2"),
    Case("gpu_init", "--tp 2"),
    Case("smoothing", "--tp 2", place="loss loss"),
    Case("llama", "--tp 2"),
    Case("fp16", "--tp 2"),
    Case("bf16", "--tp 8"),
    Case("bf16", "--pp 2"),
    Case("bf16", "--tp 4"),
    Case("bf16", "--dp 2"),
    Case("bf16", "--tp 2", "input_grad_not_reduced", r"backward decoder.layers.1.mlp(.linear_fc1)?"),
    Case("bf16", "--tp 2", "output_not_reduced", r"forward decoder.layers.1.self_attention.linear_proj"),
    Case("bf16", "--tp 2", "bias_added_n_times", r"forward decoder.layers.1.mlp.linear_fc2"),
    Case("bf16", "--tp 2", "grad_norm_partial", r"norm .*"),
    Case("bf16", "--dp 2", "grad_wrong_divisor", r"grad .*"),
    Case("bf16", "--dp 2", flags=SHARDED),
    Case("bf16", "--tp 2 --sp", "sequence_parallel_norm"),
    Case(
        "bf16",
        "--tp 2 --sp",
        "sequence_parallel_norm,replicated_grad_not_reduced",
        r"grad decoder.layers.1.pre_mlp_layernorm.\w+",
    ),
    Case("gpu_init", "--tp 2", "input_grad_not_reduced", r"backward decoder.layers.1.mlp(.linear_fc1)?"),
    Case("gpu_init", "--tp 2", "bias_added_n_times", r"forward decoder.layers.1.mlp.linear_fc2"),
    Case("gpu_init", "--pp 2", "tied_grad_not_synced", r"grad embedding.word_embeddings.weight"),
    Case("gpu_init", "--tp 2 --pp 2 --dp 2", flags="--use-distributed-optimizer"),
    Case("stages", "--tp 2 --pp 2"),
    Case("stages", "--tp 2 --pp 2", "input_grad_not_reduced", r"backward decoder.layers.1.mlp(.linear_fc1)?"),
    Case("experts", "--dp 2", flags=SPREAD),
    Case("experts", "--dp 2", flags=f"{SPREAD} --moe-token-dispatcher-type alltoall"),
    Case("experts", "--dp 2", "expert_grad_not_averaged", r"grad .*experts.*", SPREAD),
)


def command(args, case, stored):
    flags, shared_changes = REFERENCES[case.reference]
    changes = ",".join(filter(None, (shared_changes, case.changes)))
    program = [args.checkout / "pretrain_gpt.py"]
    if changes:
        program = [ROOT / "tests/frameworks/megatron/planted.py", changes, *program]
    if args.on_cpu:
        program = [ROOT / "tests/frameworks/megatron/on_cpu.py", *program]
    check = [args.shardcheck, "check", "--json", "--timeout", args.timeout, "-o", args.output / case.name]
    check += ["--trace", args.trace, *case.layout.split(), *(["--ref", stored] if stored else [])]
    return [*map(str, [*check, "--", *program]), *f"{COMMON} {flags} {case.flags}".split(), *args.flags]


def grade(case, report):
    """Whether the report is right, and what it says."""
    if "failure" in report:
        return False, report["failure"]["message"]
    final = report["after_alignment"] or report
    said = " -> ".join(
        " ".join([part["verdict"], *(finding["kind"] for finding in part["findings"])])
        for part in (report, report["after_alignment"])
        if part
    )
    if report["verdict"] != "bug":
        return final["verdict"] == "rounding" and not case.place, said
    place = "{phase} {tensor}".format(**report["findings"][0])
    return bool(re.fullmatch(case.place, place)), f"{said}, at {place}"


def run(args, slots, case, recording):
    """`recording` is the future of the case that records this one's reference, if there is one."""
    stored = recording and recording.result()[1]
    with slots:
        started = time.monotonic()
        environment = os.environ | {"PYTHONPATH": f"{args.checkout}:{os.environ.get('PYTHONPATH', '')}".rstrip(":")}
        done = subprocess.run(command(args, case, stored), capture_output=True, text=True, env=environment)
    (args.output / f"{case.name}.json").write_text(done.stdout)
    (args.output / f"{case.name}.txt").write_text(done.stderr)
    right, said = grade(case, json.loads(done.stdout))
    print(f"{'ok   ' if right else 'WRONG'} {case.name}: {said} ({time.monotonic() - started:.0f} s)", flush=True)
    if right and stored:
        shutil.rmtree(args.output / case.name)  # traces are large
    return right, args.output / case.name


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=lambda path: Path(path).resolve())
    parser.add_argument("flags", nargs="*")
    parser.add_argument("-k", default="", help="only the cases whose names match, and those that they need")
    parser.add_argument("-j", type=int, default=4)
    parser.add_argument("-o", dest="output", type=Path, default=Path("build/megatron"))
    parser.add_argument("--trace", default="full", help="as for `check`; a stored reference must keep its weights")
    parser.add_argument("--timeout", type=int, default=300)
    parser.add_argument("--shardcheck", type=Path, default=ROOT / "build/shardcheck")
    parser.add_argument("--on-cpu", action="store_true")
    args = parser.parse_intermixed_args()
    args.output.mkdir(parents=True, exist_ok=True)
    chosen = [case for case in CASES if re.search(args.k, case.name)]
    firsts = {case.reference: case for case in reversed(CASES)}
    chosen = list(dict.fromkeys([*(firsts[case.reference] for case in chosen), *chosen]))
    slots, recordings, futures = Semaphore(args.j), {}, []
    with ThreadPoolExecutor(len(CASES)) as pool:
        for case in chosen:
            futures.append(pool.submit(run, args, slots, case, recordings.get(case.reference)))
            recordings.setdefault(case.reference, futures[-1])
    right = sum(future.result()[0] for future in futures)
    print(f"{right} of {len(futures)} right")
    return right != len(futures)


if __name__ == "__main__":
    sys.exit(main())
