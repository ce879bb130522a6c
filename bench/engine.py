"""Time a training step of the engine beside eager PyTorch, and what `--exact` costs. Prints Markdown tables.

Exits 1 if a target is missed: 3 times PyTorch's speed at the six experiments' size, and its speed at the larger one.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from tests.e2e.engine import torch_gpt  # noqa: E402


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    heads: int
    sequence: int
    vocabulary: int
    steps: int
    target: float

    def __str__(self) -> str:
        return f"{self.layers} x {self.width}, sequence {self.sequence}, vocabulary {self.vocabulary:,}"


SIZES = [Size(1, 64, 2, 32, 50304, 20, 3), Size(4, 512, 8, 256, 50304, 3, 1), Size(4, 512, 8, 256, 1024, 4, 1)]


def run_engine(options: argparse.Namespace, size: Size, steps: int, more: str) -> tuple[float, float]:
    """The best step's wall time, and the whole run's processor time."""
    flags = (
        f"--num-layers {size.layers} --hidden-size {size.width} --num-attention-heads {size.heads} "
        f"--seq-length {size.sequence} --vocab-size {size.vocabulary} --train-iters {steps} --eval-iters 0 "
        f"--hidden-dropout 0 --attention-dropout 0 --weight-decay 0 --threads {options.threads} --json {more}"
    )
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    output = subprocess.run([options.program, "train", *flags.split()], capture_output=True, check=True).stdout
    return min(json.loads(output)["step_seconds"]), resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before


def engine_step(options: argparse.Namespace, size: Size, more: str = "") -> float:
    best, spent = run_engine(options, size, size.steps, more)
    if not options.busy:
        return best
    # The engine maps its memory once, so a step after the first spends no time in the kernel.
    return (spent - run_engine(options, size, 1, more)[1]) / (size.steps - 1)


def first_weights(size: Size) -> dict[str, torch.Tensor]:
    width = size.width
    shapes: dict[str, tuple[int, ...]] = {"decoder.final_layernorm": (width,)}
    for index in range(size.layers):
        layer = {
            "input_layernorm": (width,),
            "self_attention.linear_qkv": (3 * width, width),
            "self_attention.linear_proj": (width, width),
            "pre_mlp_layernorm": (width,),
            "mlp.linear_fc1": (4 * width, width),
            "mlp.linear_fc2": (width, 4 * width),
        }
        shapes |= {f"decoder.layers.{index}.{name}": shape for name, shape in layer.items()}
    weights = {f"{name}.bias": torch.zeros(shape[0]) for name, shape in shapes.items()}
    shapes["embedding.word_embeddings"] = (size.vocabulary, width)
    shapes["embedding.position_embeddings"] = (size.sequence, width)
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = 0.02 * torch.randn(shape) if len(shape) == 2 else torch.ones(shape)
    return {name: weight.requires_grad_() for name, weight in weights.items()}


def torch_step(options: argparse.Namespace, size: Size, fused: bool) -> float:
    model, weights = torch_gpt.Architecture(size.layers, size.heads), first_weights(size)
    optimizer = torch.optim.AdamW(torch_gpt.decay_groups(weights, 0), fused=fused)
    clock, times = time.process_time if options.busy else time.perf_counter, []
    for _ in range(size.steps):
        tokens = torch.randint(size.vocabulary, (1, size.sequence + 1))
        start = clock()
        optimizer.zero_grad()
        torch_gpt.loss(model, weights, tokens[:, :-1], tokens[:, 1:]).backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.step()
        times.append(clock() - start)
    return statistics.mean(times[1:]) if options.busy else min(times)


def beside_pytorch(options: argparse.Namespace) -> bool:
    print("| Model | Engine, ms | PyTorch, ms | With fused Adam, ms |\n|---|---|---|---|")
    met = True
    for size in SIZES:
        rounds = [
            (engine_step(options, size), torch_step(options, size, fused=False), torch_step(options, size, fused=True))
            for _ in range(options.rounds)
        ]
        ours, plain, fused = (1e3 * min(times) for times in zip(*rounds, strict=True))
        print(f"| {size} | {ours:.1f} | {plain:.1f} ({plain / ours:.1f}x) | {fused:.1f} ({fused / ours:.1f}x) |")
        met &= plain / ours >= size.target
    return met


def exact_cost(options: argparse.Namespace) -> None:
    print("\n| Model | TP=1 | TP=2 | TP=2, bf16 |\n|---|---|---|---|")
    for size in (SIZES[0], SIZES[2]):
        cells = []
        for precision, tp in (("", 1), ("", 2), ("--bf16", 2)):
            flags = f"--tensor-model-parallel-size {tp} {precision}"
            rounds = [
                (engine_step(options, size, flags), engine_step(options, size, f"{flags} --exact"))
                for _ in range(options.rounds)
            ]
            plain, exact = map(min, zip(*rounds, strict=True))
            cells.append(f"{exact / plain - 1:+.0%}")
        print(f"| {size} | {' | '.join(cells)} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default=ROOT / "build" / "shardcheck")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3, help="each figure is the best of so many runs")
    parser.add_argument("--busy", action="store_true", help="for a shared machine: one thread's mean processor time")
    options = parser.parse_args()
    if options.busy:
        options.threads = 1
    torch.set_num_threads(options.threads)
    met = beside_pytorch(options)
    exact_cost(options)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
