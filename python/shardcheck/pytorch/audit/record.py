"""An audit's record: a few numbers in place of each tensor, so that its size does not follow the model's."""

import hashlib
import json
import socket
from typing import Any

import torch
from torch import Tensor

from ...recorder.plan import Plan
from ...recorder.record import Fields
from .. import compat
from ..record import LABELS, TensorRecord
from ..tensors import fingerprint, local

SUMMED_AT_ONCE = 1 << 23  # a sum widens all its input first

SUMS = 13  # a prime, so that no bucket is a column of a matrix
SAMPLES = 32


def key(thing: Any) -> str:
    return hashlib.blake2b(repr(thing).encode(), digest_size=6).hexdigest()


def wide(tensor: Tensor) -> Tensor:
    values = local(tensor)
    return values.to(torch.promote_types(values.dtype, torch.float32))


def total(values: Tensor) -> Tensor:
    """A sum in fp64, without a copy of all the values in that type."""
    if values.device.type == "mps":
        values = values.cpu()
    return torch.stack([chunk.sum(dtype=torch.float64) for chunk in values.reshape(-1).split(SUMMED_AT_ONCE)]).sum()


def sums(tensor: Tensor) -> Tensor:
    """Linear in the values, and two tensors' sums lie about as far apart as they do."""
    values = wide(tensor).reshape(-1)
    whole = len(values) // SUMS * SUMS
    found = values[:whole].view(whole // SUMS, SUMS).sum(0)
    found[: len(values) - whole] += values[whole:]
    return found


def hash_of(tensor: Tensor) -> str:
    with compat.without_function_modes():
        return key(fingerprint(wide(tensor)))


def digest(tensor: Tensor) -> Fields:
    with compat.without_function_modes():
        values = wide(tensor)
        size = {"count": values.numel(), "axes": values.dim(), "norm": float(total(values.square())) ** 0.5}
        return size | {"hash": hash_of(values), "sums": sums(values).tolist()}


def samples(tensor: Tensor) -> list[float]:
    values = local(tensor).reshape(-1)
    return values[:: max(0, len(values) // SAMPLES - 1) | 1][:SAMPLES].tolist()


class AuditRecord(TensorRecord):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.starts: dict[int, Fields] = {}  # by parameter
        self._dropouts: set[int] = set()

    def open(self, rank: int, world: int) -> None:
        super().open(rank, world)
        self.event("audit", {"host": socket.gethostname(), "directions": self.plan.audit, "lifted": self.plan.in_fp32})

    def event(self, event: str, fields: Fields) -> None:
        if event == "module":  # the recorder would look for the tensors of its parameters
            event = "layer"
            self._dropouts |= {fields["id"]} if "Dropout" in fields["class"] else set()
        super().event(event, fields)

    def parameter(self, fields: Fields, value: Tensor) -> None:
        self.starts[fields["id"]] = start = digest(value)
        place = [fields.get(name) for name in ("ranges", "first", "split")]
        kept = {name: fields.get(name) for name in ("id", "name", "trainable", "gathered")}
        facts = {"place": key(place), "axes": len(fields.get("whole", value.shape)), "samples": samples(value)}
        self.event("part", kept | start | facts | {"dtype": LABELS.get(value.dtype), "device": str(value.device)})

    def batch(self, phase: str, fields: Fields, batch: Tensor) -> None:
        if phase == "input" and not fields["slot"].startswith("local:"):
            self.event("batch", {"pass": fields["pass"], "hash": key(fingerprint(batch))})

    def encoded_tensor(self, text: bytes, tensor: Tensor) -> None:
        fields = json.loads(text)
        if fields["phase"] in ("weight", "loss") or (fields["phase"] in ("forward", "recompute") and self.step == 1):
            if fields.get("module") in self._dropouts:
                zeros = local(tensor) == 0
                fields |= {"zeros": int(zeros.sum()), "mask": key(fingerprint(zeros))}
                fields["signed"] = bool((local(tensor) < 0).any())
            self.event("digest", fields | digest(tensor))
