"""Running `shardcheck train`, and putting the shards in its trace back together."""

import json
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.support.harness.run import SHARDCHECK

SHORT = {
    "tp": "--tensor-model-parallel-size",
    "dp": "--data-parallel-size",
    "sp": "--sequence-parallel",
    "mb": "--micro-batch-size",
    "zero": "--use-distributed-optimizer",
}
NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"


def words(flags):
    """Splits flags, and spells out the short names of layouts: "tp 2 sp"."""
    return [SHORT.get(word, word) for word in flags.split()]


def shardcheck(*arguments):
    return subprocess.run([SHARDCHECK, *map(str, arguments)], capture_output=True, text=True, timeout=120)


def train(flags, *more):
    done = shardcheck("train", "--json", *words(flags), *more)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    del result["step_seconds"]
    return result


@dataclass
class Run:
    losses: list
    grad_norms: list
    tensors: dict  # (step, "weight" or "grad", name): the whole tensor
    batches: dict  # (step, "input" or "label"): the rows of rank 0


def read_rank(folder, rank):
    events = [json.loads(line) for line in (folder / f"rank{rank}.jsonl").read_text().splitlines()]
    files = {int(path.suffixes[0][5:]): load_file(path) for path in folder.glob(f"rank{rank}.step*.safetensors")}
    parameters = {event["id"]: event for event in events if event["event"] == "parameter"}
    for event in events:
        if event["event"] == "tensor":
            yield event, parameters.get(event.get("parameter")), files[event["file"]][event["key"]]


def record(flags, folder: Path):
    done = shardcheck("record", "-o", folder, "--", SHARDCHECK, "train", "--json", *words(flags))
    assert done.returncode == 0, done.stderr
    result = json.loads(next(line for line in (done.stdout + done.stderr).splitlines() if line.startswith("{")))
    shards, axes, batches = defaultdict(dict), {}, defaultdict(list)
    for rank in range(len(list(folder.glob("rank*.jsonl")))):
        for event, parameter, tensor in read_rank(folder, rank):
            if parameter:
                key = event["step"], event["phase"], parameter["name"]
                split = parameter.get("split", {"axis": 0, "index": 0})
                axes[key] = split["axis"]
                assert torch.equal(shards[key].setdefault(split["index"], tensor), tensor), f"copies differ: {key}"
            elif event["phase"] in ("input", "label") and rank == 0:
                batches[event["step"], event["phase"]].append(tensor)
    tensors = {key: torch.cat(list(parts.values()), axes[key]) for key, parts in shards.items()}
    return Run(result["losses"], result["grad_norms"], tensors, {key: torch.cat(rows) for key, rows in batches.items()})


def distance(test, reference):
    """The largest difference, as a share of the largest value."""
    test, reference = torch.as_tensor(test, dtype=torch.float64), torch.as_tensor(reference, dtype=torch.float64)
    assert test.shape == reference.shape
    return float((test - reference).abs().max() / reference.abs().max())
