"""The rules that people use today. Each says True where it would raise an alarm."""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from shardcheck import arrays

from .pair import Pair

RELATIVE_TOLERANCE = {"fp32": 1.3e-6, "bf16": 1.6e-2, "fp16": 1e-3}
FREE_STEPS = 10


def fails_assert_close(ref: np.ndarray, test: np.ndarray, precision: str) -> bool:
    """`torch.testing.assert_close`, with its defaults for the type that the runs compute in."""
    return not np.all(np.abs(test - ref) <= 1e-5 + RELATIVE_TOLERANCE[precision] * np.abs(ref))


def fails_cosine_and_maximum(ref: np.ndarray, test: np.ndarray) -> bool:
    """msprobe: a cosine over 0.99, and no element off by 1e-3."""
    ref, test = ref.ravel(), test.ravel()
    if np.array_equal(ref, test):
        return False
    return not (ref @ test > 0.99 * np.linalg.norm(ref) * np.linalg.norm(test) and np.abs(test - ref).max() < 1e-3)


def aligned_tensors(pair: Pair, ref: Path, test: Path) -> Iterator[arrays.Pair]:
    """Every gradient of every step, then the last weights. Of a program that only infers, its output."""
    if "--infer" in pair.test:
        outputs = arrays.aligned(ref, test, "forward")
        yield outputs[list(outputs)[-1]]
        return
    for step in range(1, pair.steps + 1):
        yield from arrays.aligned(ref, test, "grad", step).values()
    yield from arrays.aligned(ref, test, "update", pair.steps).values()


def on_tensors(pair: Pair, ref: Path, test: Path) -> dict[str, bool]:
    close = cosine = False
    for tensors in aligned_tensors(pair, ref, test):
        close = close or fails_assert_close(*tensors, pair.precision)
        cosine = cosine or fails_cosine_and_maximum(*tensors)
        if close and cosine:
            break
    return {"assert_close": close, "cosine_and_maximum": cosine}


def free_losses(command: str, source: str, folder: Path) -> np.ndarray:
    """The losses of a run that is not steered, as a test of golden values would see them."""
    results = folder / "results.json"
    flags = (
        f"--json --exit-interval {FREE_STEPS}" if source == "engine" else f"--steps {FREE_STEPS} --results {results}"
    )
    done = subprocess.run(f"{command} {flags}", shell=True, capture_output=True, check=True, timeout=600)
    if source == "engine":
        return np.array(json.loads(done.stdout)["losses"], dtype=np.float32)
    return np.array([step["loss"] for step in json.loads(results.read_text())], dtype=np.float32)


def on_losses(ref: np.ndarray, test: np.ndarray) -> dict[str, bool]:
    return {
        "losses_equal": not np.array_equal(ref, test, equal_nan=True),
        "losses_within_5%": not np.allclose(test, ref, rtol=0.05, atol=0, equal_nan=True),
    }
