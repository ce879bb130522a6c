"""An audit's record: a few numbers in place of each tensor, so that its size does not follow the model's."""

import hashlib
import json
import socket
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...recorder.plan import Plan
from ...recorder.record import Fields
from .. import compat
from ..model import naming
from ..model.structure import Node
from ..record import LABELS, TensorRecord
from ..tensors import fingerprint, local, marks

PROBED_STEP = 2
CALLERS = 12  # frames that tell one call of `backward` in the program from another
SUMMED_AT_ONCE = 1 << 23  # a sum widens all its input first
SUMS = 13  # a prime, so that no bucket is a column of a matrix
SAMPLES = 32


def key(thing: Any) -> str:
    return hashlib.blake2b(repr(thing).encode(), digest_size=6).hexdigest()


def caller() -> str:
    frame = sys._getframe()
    places: list[tuple[str, int]] = []
    while frame.f_back is not None and len(places) < CALLERS:
        frame = frame.f_back
        if "shardcheck" not in frame.f_globals.get("__name__", ""):
            places.append((frame.f_code.co_filename, frame.f_lineno))
    return key(places)


def describe(node: Node | None, module: nn.Module) -> Fields:
    return {"module": node.name if node else "", "class": naming.class_name(module)}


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


def gap(a: Tensor, b: Tensor) -> Tensor:
    """For the size of `b`."""
    return (a - b).norm() / b.norm().clamp(min=1e-30)  # type: ignore[no-any-return]


def read(events: list[Fields]) -> list[Fields]:
    """Puts numbers in place of the tensors, with one wait for each device. Those of integers become a hash."""
    alike: dict[Any, list[tuple[Fields, str]]] = defaultdict(list)
    for fields in events:
        for name in (name for name, value in fields.items() if isinstance(value, Tensor)):
            alike[fields[name].device, fields[name].dtype].append((fields, name))
    with compat.without_function_modes():
        joined = [torch.cat([fields[name].reshape(-1) for fields, name in places]) for places in alike.values()]
        for places, values in zip(alike.values(), joined, strict=True):
            numbers = iter(values.tolist())
            for fields, name in places:
                found = [next(numbers) for _ in range(fields[name].numel())]
                hashed = None if values.is_floating_point() else key((fields.get("count"), found))
                fields[name] = found[0] if not fields[name].dim() else hashed or found
    return events


def hash_of(tensor: Tensor) -> str:
    with compat.without_function_modes():
        return key(fingerprint(wide(tensor)))


def digest(tensor: Tensor) -> Fields:
    with compat.without_function_modes():
        values = wide(tensor)
        size = {"count": values.numel(), "axes": values.dim(), "norm": total(values.square()).sqrt()}
        return size | {"hash": marks(values) if values.numel() else key(()), "sums": sums(values)}


def samples(tensor: Tensor) -> Tensor:
    values = local(tensor).reshape(-1)
    return wide(values[:: max(0, len(values) // SAMPLES - 1) | 1][:SAMPLES]).clone()


class AuditRecord(TensorRecord):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.starts: dict[int, Fields] = {}  # by parameter
        self._dropouts: set[int] = set()
        self._unread: list[tuple[str, Fields]] = []
        self.on_batch: Callable[[str, str, Tensor], None] = lambda phase, slot, batch: None

    def open(self, rank: int, world: int) -> None:
        super().open(rank, world)
        self.event("audit", {"host": socket.gethostname(), "directions": self.plan.audit, "lifted": self.plan.in_fp32})

    def event(self, event: str, fields: Fields) -> None:
        if event == "module":  # the recorder would look for the tensors of its parameters
            event = "layer"
            self._dropouts |= {fields["id"]} if "Dropout" in fields["class"] else set()
        super().event(event, fields)

    def measured(self, event: str, fields: Fields) -> None:
        """An event whose numbers may still be tensors. They are read when the step ends, so that a GPU stays busy."""
        self._unread.append((event, fields))

    def _write_measured(self) -> None:
        unread, self._unread = self._unread, []
        read([fields for _, fields in unread])
        for event in unread:
            self.event(*event)

    def end_step(self) -> None:
        self._write_measured()
        super().end_step()

    def close(self) -> None:
        self._write_measured()
        super().close()

    def parameter(self, fields: Fields, value: Tensor) -> None:
        self.starts[fields["id"]] = start = read([digest(value) | {"samples": samples(value)}])[0]
        place = [fields.get(name) for name in ("ranges", "first", "split")]
        kept = {name: fields.get(name) for name in ("id", "name", "trainable", "gathered")}
        facts = {"place": key(place), "axes": len(fields.get("whole", value.shape))}
        self.event("part", kept | start | facts | {"dtype": LABELS.get(value.dtype), "device": str(value.device)})

    def batch(self, phase: str, fields: Fields, batch: Tensor) -> None:
        if phase == "input" and not fields["slot"].startswith("local:"):
            self.event("batch", {"pass": fields["pass"], "hash": key(fingerprint(batch))})
        self.on_batch(phase, fields["slot"], batch)

    def encoded_tensor(self, text: bytes, tensor: Tensor) -> None:
        fields = json.loads(text)
        if fields["phase"] in ("weight", "loss") or (fields["phase"] in ("forward", "recompute") and self.step == 1):
            if fields.get("module") in self._dropouts and local(tensor).numel():
                zeros = local(tensor) == 0
                fields |= {"zeros": zeros.sum(), "mask": marks(zeros), "signed": (local(tensor) < 0).any()}
            self.measured("digest", fields | digest(tensor))
