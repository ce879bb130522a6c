"""Measure the tables of docs/answers.md on the built-in engine, and draw its plot."""

import argparse
import functools
import json
import math
import statistics
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
SHARDCHECK = ROOT / "build" / "shardcheck"
NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"
TP = "--tensor-model-parallel-size"
WHOLE = "--use-cpu-initialization"
PRECISIONS = {"fp64": "--fp64", "fp32": "", "fp16": "--fp16 --initial-loss-scale 1024", "bf16": "--bf16"}

# The weights stand still, so each of its steps is a fresh sample of the gap.
STILL = f"--num-layers 2 --hidden-size 64 --num-attention-heads 8 --train-iters 20 --lr 0 {WHOLE} {NO_DROPOUT}"
EQUAL = f"{STILL} --vocab-size 1024"  # which no layout pads
TRAINED = (
    "--num-layers 2 --hidden-size 64 --num-attention-heads 8 --vocab-size 1024 --bf16 --micro-batch-size 2 "
    "--global-batch-size 4 --train-iters 600 --lr 3e-3 --lr-warmup-iters 20 --lr-decay-style cosine "
    f"--eval-iters 50 {NO_DROPOUT}"
)
VARIANTS = [
    ("layout", "TP=2", f"{WHOLE} {TP} 2"),
    ("layout", "TP=4, sequence parallel", f"{WHOLE} {TP} 4 --sequence-parallel"),
    ("layout", "DP=2", f"{WHOLE} --data-parallel-size 2"),
    ("set-up", "other starting weights", f"{TP} 2"),
    ("set-up", "another seed", WHOLE + " --seed {other_seed}"),
    ("fault", "input_grad_not_reduced", f"{WHOLE} {TP} 2 --fault input_grad_not_reduced"),
    ("fault", "grad_reduced_twice", f"{WHOLE} {TP} 2 --fault grad_reduced_twice"),
    ("fault", "grad_norm_partial", f"{WHOLE} {TP} 2 --fault grad_norm_partial"),
    ("fault", "bias_added_n_times", f"{WHOLE} {TP} 2 --fault bias_added_n_times"),
    ("fault", "dp_grad_not_synced", f"{WHOLE} --data-parallel-size 2 --fault dp_grad_not_synced"),
]
COLOURS = {"layout": "#0072b2", "set-up": "#767676", "fault": "#d55e00"}


class Gaps(NamedTuple):
    """A variant less its reference, for each seed."""

    group: str
    name: str
    first_loss: list[float]
    first_norm: list[float]  # relative
    final_loss: list[float]


@functools.cache
def train(flags: str) -> dict[str, list[float]]:
    command = [str(SHARDCHECK), "train", "--json", "--threads", "1", *flags.split()]
    result: dict[str, list[float]] = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return result


def loss_gap(flags: str, parallel: str) -> str:
    """The mean size of the relative gap in loss, over the steps."""
    pairs = zip(train(flags)["losses"], train(f"{flags} {parallel}")["losses"], strict=True)
    mean = statistics.fmean(abs(test - ref) / ref for ref, test in pairs)
    return f"{mean:.1e}" if mean else "0"


def table(heading: list[str], rows: Iterable[list[str]]) -> None:
    print("| " + " | ".join(heading) + " |\n" + "|---" * len(heading) + "|")
    for row in rows:
        print("| " + " | ".join(row) + " |", flush=True)
    print()


def growth() -> None:
    sizes = [2, 4, 8]
    cases = {
        "padding alone, fp32": (STILL, "--without init_by_layout"),
        "set-up equal, fp32": (EQUAL, ""),
        "set-up equal, bf16": (f"{EQUAL} --bf16", ""),
    }
    rows = ([name, *(loss_gap(flags, f"{TP} {n} {more}") for n in sizes)] for name, (flags, more) in cases.items())
    table(["", *(f"TP={n}" for n in sizes)], rows)
    spreads = [0.002, 0.02, 0.2, 2]
    rows = (
        [name, *(loss_gap(f"{EQUAL} {PRECISIONS[name]} --init-method-std {std}", f"{TP} 2") for std in spreads)]
        for name in ("fp32", "bf16")
    )
    table(["`--init-method-std`", *map(str, spreads)], rows)


def precision() -> None:
    cases = {
        "one rank against TP=8": ("", f"{TP} 8"),
        "ring against tree, at TP=8": (f"{TP} 8", "--collective tree"),
        "one rank against TP=8, `--exact`": ("--exact", f"{TP} 8"),
    }
    rows = (
        [name, *(loss_gap(f"{EQUAL} {flag} {both}", test) for flag in PRECISIONS.values())]
        for name, (both, test) in cases.items()
    )
    table(["", *PRECISIONS], rows)


def measure_gaps(seeds: int) -> list[Gaps]:
    variants = [Gaps(group, name, [], [], []) for group, name, _ in VARIANTS]
    for seed in range(1, seeds + 1):
        ref = train(f"{TRAINED} --seed {seed} {WHOLE}")
        print(f"seed {seed}: the reference's loss falls from {ref['losses'][0]:.2f} to {ref['validation'][-1]:.2f}")
        for gaps, (_, _, flags) in zip(variants, VARIANTS, strict=True):
            test = train(f"{TRAINED} --seed {seed} {flags.format(other_seed=seed % seeds + 1)}")
            gaps.first_loss.append(test["losses"][0] - ref["losses"][0])
            gaps.first_norm.append(test["grad_norms"][0] / ref["grad_norms"][0] - 1)
            gaps.final_loss.append(test["validation"][-1] - ref["validation"][-1])
    return variants


def size_range(values: list[float]) -> str:
    sizes = [abs(value) for value in values]
    ends = (f"{size:.0e}" if size else "0" for size in (min(sizes), max(sizes)))
    return " to ".join(dict.fromkeys(ends))


def draw_panel(variants: list[Gaps], field: str, title: str, left: int, decades: range) -> Iterable[str]:
    width, bottom = 270, 44 + 24 * len(variants)

    def place(exponent: float) -> float:
        return left + width * (min(max(exponent, decades[0]), decades[-1]) - decades[0]) / (len(decades) - 1)

    yield f'<text x="{left + width / 2}" y="24" text-anchor="middle" font-weight="bold">{title}</text>'
    for decade in decades:
        label = ("≤" if decade == decades[0] else "") + (f"1e{decade}" if decade < 0 else str(10**decade))
        yield f'<path d="M{place(decade):.0f} 38V{bottom}" stroke="#ddd"/>'
        yield f'<text x="{place(decade):.0f}" y="{bottom + 16}" text-anchor="middle" font-size="11">{label}</text>'
    for row, gaps in enumerate(variants):
        for value in getattr(gaps, field):
            x = place(math.log10(abs(value)) if value else -math.inf)
            yield f'<circle cx="{x:.1f}" cy="{54 + 24 * row}" r="4" fill="{COLOURS[gaps.group]}" opacity=".65"/>'


def draw(variants: list[Gaps]) -> str:
    height = 74 + 24 * len(variants)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 870 {height}" font-family="sans-serif" font-size="13">',
        "<title>Gaps from the one-rank run, one dot a seed</title>",
        f'<rect width="870" height="{height}" fill="white"/>',
    ]
    for row, gaps in enumerate(variants):
        style = f'y="{58 + 24 * row}" fill="{COLOURS[gaps.group]}"'
        if row == 0 or gaps.group != variants[row - 1].group:
            parts.append(f'<text x="10" {style} font-weight="bold">{gaps.group}</text>')
        parts.append(f'<text x="70" {style}>{gaps.name}</text>')
    parts += draw_panel(variants, "final_loss", "gap in final loss", 260, range(-5, 1))
    parts += draw_panel(variants, "first_norm", "relative gap in the first gradient norm", 580, range(-5, 2))
    return "\n".join([*parts, "</svg>\n"])


def convergence(seeds: int, plot: Path) -> None:
    variants = measure_gaps(seeds)
    rows = (
        [
            f"{gaps.group}: {gaps.name}",
            size_range(gaps.first_loss),
            size_range(gaps.first_norm),
            f"{min(gaps.final_loss):+.4f} to {max(gaps.final_loss):+.4f}",
        ]
        for gaps in variants
    )
    table(["", "First loss", "First gradient norm, relative", "Final loss"], rows)
    plot.write_text(draw(variants), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["growth", "precision", "convergence"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--plot", type=Path, default=ROOT / "docs" / "convergence.svg")
    options = parser.parse_args()
    if options.table == "convergence":
        convergence(options.seeds, options.plot)
    elif options.table == "growth":
        growth()
    else:
        precision()


if __name__ == "__main__":
    main()
