"""Random jobs for the built-in engine: healthy layouts, planted faults and set-up differences."""

import random
import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tests.e2e.engine.runs import NO_DROPOUT, SHARDCHECK, words
from tests.e2e.engine.test_faults import FAULTS

from .pair import Pair

PRECISIONS = {"fp32": "", "bf16": "--bf16", "fp16": "--fp16 --initial-loss-scale 1024"}
LAYOUTS_PER_JOB = 5
MOST_PASSES = 8  # in a step, over all ranks: the time of a check follows this
SAME_START = "--use-cpu-initialization"
UNPADDED = "--make-vocab-size-divisible-by 1"
FRESH = "--init-bias-std 0 --lr 3e-4 --lr-warmup-iters 2000 --train-iters 10000"

# Each is given to a healthy job with this probability.
OPTIONS = [
    (0.4, ["--init-bias-std 0.02"]),
    (0.4, ["--eod-mask-loss"]),
    (0.3, ["--normalization RMSNorm"] * 4 + ["--normalization None"]),
    (0.3, ["--position-embedding-type alibi", "--position-embedding-type none"]),
    (0.3, ["--untie-embeddings-and-output-weights"]),
    (0.2, ["--disable-bias-linear"]),
    (0.2, ["--label-smoothing 0.1"]),
    (0.1, ["--linear-attention"]),
    (0.2, ["--optimizer sgd"]),
    (0.5, ["--clip-grad 0", "--clip-grad 0.1", "--clip-grad 100"]),
    (0.5, ["--lr 1e-2", "--lr 1e-4", "--lr 1e-6"]),
    (0.4, ["--init-method-std 0.006", "--init-method-std 0.05", "--init-method-std 0.1"]),
    (0.2, ["--grad-reduce-in-bf16"]),
]


def pair(name: str, precision: str, job: str, layout: str, ref_layout: str = "", **fields: Any) -> Pair:
    def command(flags: str) -> str:
        return shlex.join([str(SHARDCHECK), "train", "--threads", "1", *words(f"{PRECISIONS[precision]} {flags}")])

    return Pair(name, "engine", precision, command(f"{job} {ref_layout}"), command(f"{job} {layout}"), **fields)


def model(draw: random.Random, heads: int, layers: int) -> str:
    """The vocabulary and the sequence can be split over as many ranks as the heads can."""
    width, sequence = heads * draw.choice([4, 6, 8, 12]), heads * draw.randint(2, 4)
    return (
        f"--num-layers {layers} --hidden-size {width} --num-attention-heads {heads} --seq-length {sequence} "
        f"--vocab-size {24 * draw.randint(3, 20)} --seed {draw.randrange(1 << 30)} {UNPADDED} {NO_DROPOUT} {SAME_START}"
    )


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def layout(draw: random.Random, heads: int, batch: int) -> str:
    tp = draw.choice(divisors(heads))
    parts = draw.choice([n for n in divisors(batch) if n * tp <= MOST_PASSES])
    dp = draw.choice(divisors(parts))
    flags = f"tp {tp} dp {dp} mb {batch // parts}"
    extras = [("sp", tp > 1), ("zero", dp > 1), ("--collective tree", tp * dp > 2)]
    return " ".join([flags, *(flag for flag, applies in extras if applies and draw.random() < 0.4)])


def healthy(seed: int, count: int) -> Iterator[Pair]:
    for number in range(count // LAYOUTS_PER_JOB):
        draw = random.Random(f"healthy {seed} {number}")
        precision = draw.choice(["fp32", "fp32", "bf16", "bf16", "bf16", "fp16"])
        heads, batch = draw.choice([4, 6, 8]), draw.choice([2, 4, 6, 8])
        options = [draw.choice(choices) for chance, choices in OPTIONS if draw.random() < chance]
        job = " ".join([model(draw, heads, draw.choice([1, 1, 2, 3, 5])), f"--global-batch-size {batch}", *options])
        layouts = [layout(draw, heads, batch) if draw.random() < 0.2 else f"tp 1 dp 1 mb {batch}"]
        while len(layouts) <= LAYOUTS_PER_JOB:
            if (another := layout(draw, heads, batch)) not in layouts:
                layouts.append(another)
        for test in layouts[1:]:
            yield pair(f"job{number} {test}", precision, job, test, layouts[0])


def faulty_job(draw: random.Random) -> str:
    """With what several faults need to have any effect: unequal masks, and a clip that acts."""
    return (
        f"{model(draw, draw.choice([4, 8]), draw.choice([2, 3, 4]))} --global-batch-size 4 mb 2 "
        "--init-bias-std 0.02 --eod-mask-loss --clip-grad 0.25 --lr-decay-style constant"
    )


def place_test(phases: str, pattern: str) -> Callable[[str, str], bool]:
    return lambda phase, tensor: phase in phases.split() and re.match(pattern, tensor) is not None


def faults(seed: int, jobs: int, flags: str = "") -> Iterator[Pair]:
    for number in range(jobs):
        job = f"{faulty_job(random.Random(f'faults {seed} {number}'))} {flags}"
        for kind, both, layout, phases, place in FAULTS:
            # A tiny learning rate moves no bf16 weight, which leaves that row's fault without effect.
            for precision in ["fp16"] if "--fp16" in both else ["fp32"] if "--lr" in both else ["fp32", "bf16"]:
                name = " ".join(f"job{number} {kind} {layout} {both}".split())
                test = f"{layout} --fault {kind} --fault-layer 1"
                fields = {"expected": "bug", "kind": kind, "is_place": place_test(phases, place)}
                yield pair(name, precision, f"{job} {both}", test, **fields)


def setups(seed: int) -> Iterator[Pair]:
    job = faulty_job(random.Random(f"setups {seed}"))
    differences = {
        "vocab_padding": (f"{job} --make-vocab-size-divisible-by 128 --vocab-size 300", "tp 2"),
        "init_by_layout": (job.replace(SAME_START, ""), "tp 2"),
        "dropout_streams": (f"{job} --attention-dropout 0.1", "tp 2"),
        "global_batch": (job, "dp 2 --global-batch-size 16"),
        "hidden_default": (job, "tp 2 --norm-epsilon 1e-6"),
    }
    for kind, (both, layout) in differences.items():
        for precision in ("fp32", "bf16"):
            yield pair(kind, precision, both, layout, expected="setup", kind=kind)


def with_and_without_stirring(seed: int) -> Iterator[Pair]:
    """The faults in a model as it is at the start of real training: zero biases, and a learning rate near zero."""
    for each in [*faults(seed, 1, FRESH), *healthy(seed, 50)]:
        yield each
        yield replace(each, thorough=False)
