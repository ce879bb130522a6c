"""Sums up what a step inherits besides its weights, so that a test that resumes can be held against the reference.

A reference cannot know where that will be, so it does this at every step: if it is small, or a seam is expected.
"""

import contextlib
import hashlib
import pickle
import random
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import compat, patches
from ..compat import Function
from ..model import masters, naming, summaries
from ..record import LABELS
from ..tensors import sample
from . import seams
from .context import Context, Intervention, Update
from .gradients import Gradients, scalers

SMALL = 1 << 21  # a rank's weights, up to which this costs next to nothing

_schedules: list[weakref.ref[Any]] = []
_retired: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # the models of this process's earlier segments


def _new_schedule(original: Function, schedule: Any, *args: Any, **kwargs: Any) -> None:
    original(schedule, *args, **kwargs)
    _schedules.append(weakref.ref(schedule))


def _random_states() -> Iterator[tuple[str, bytes]]:
    yield "PyTorch's", bytes(torch.get_rng_state().tolist())
    if torch.cuda.is_initialized():
        yield "the GPU's", bytes(torch.cuda.get_rng_state().tolist())
    if numpy := sys.modules.get("numpy.random"):
        state = numpy.get_state(legacy=False)["state"]
        yield "NumPy's", pickle.dumps([getattr(part, "tolist", lambda part=part: part)() for part in state.values()])
    yield "Python's", repr(random.getstate()).encode()


class Carried(Intervention):
    """It changes nothing, but only a steered run needs it."""

    def __init__(self, context: Context, seam: seams.Seams, gradients: Gradients) -> None:
        super().__init__(context)
        self.seam, self.gradients = seam, gradients
        self._step = 0
        self._in_full = False
        patches.connect(new_schedule=_new_schedule)

    def retire(self) -> None:
        _retired.update(top.module for top in self.structure.tops if top.module is not None)

    def before_pass(self) -> None:
        record, plan = self.record, self.record.plan
        if self._step == record.step or not seams.may_train():
            return
        self._step = record.step
        self.seam.mark()
        for name, state in () if self.progress.routine.begun else _random_states():
            self._write("random", name, value=int.from_bytes(hashlib.sha256(state).digest()[:6], "little"))
        if plan.is_test:
            self._in_full = plan.segment > 0 and record.step == 1
        elif record.step == 2 and not record.sketches():  # no test can resume against sketches
            self._in_full = plan.resumes or sum(p.part.tensor.numel() for p in self.structure.parameters) <= SMALL
        if self._in_full:
            self._write("all", "")
            self._write_counters()
            self._write_buffers()

    def before_update(self, update: Update) -> None:
        if not self._in_full:
            return
        optimizer = update.optimizer
        for count in set(seams.step_counts(optimizer)):
            self._write("count", "", value=count)
        for tensor in (tensor for group in optimizer.param_groups for tensor in group["params"]):
            if not (runs := self.masters.runs(tensor)):
                continue
            weight, state = runs[0].parameter, optimizer.state.get(tensor)
            for key, value in state.items() if isinstance(state, dict) else ():
                if isinstance(value, Tensor) and key != "step":
                    self._write_tensor("moment", weight.name, value, key=str(key))
            if runs[0].copied and tensor.element_size() > weight.part.tensor.element_size():
                some = sample(tensor)
                self._write_tensor("master", weight.name, tensor, rounded=some.equal(some.to(weight.values).to(some)))

    def _write_counters(self) -> None:
        optimizers = masters.optimizers()
        live = (one for reference in _schedules if (one := reference()) and one.optimizer in optimizers)
        for number, schedule in enumerate(live):
            self._write("schedule", type(schedule).__name__, key=str(number), value=float(schedule.last_epoch))
        if (scale := self.gradients.loss_scale()) is not None:
            self._write("scale", "loss scale", value=scale)
        for scaler in scalers()[:1]:
            self._write("scale", "count of steps since the loss scale changed", value=compat.scaler_count(scaler))

    def _write_buffers(self) -> None:
        """Searching for models that are never called, such as an average of the weights, takes a while."""
        models = [top.module for top in self.structure.tops if top.module is not None]
        trained = {id(module) for model in models for module in naming.descendants(model)}
        if self.record.plan.resumes:
            others = (model for model in naming.live_models() if not any(module in _retired for module in model))
            models += [model[0] for model in others if not any(id(module) in trained for module in model)]
        found: dict[str, list[Tensor]] = {}
        for model in models:
            for path, module in model.named_modules():
                held = dict(compat.own_buffers(module))
                if id(module) not in trained:
                    held |= compat.own_parameters(module)
                    path = f"{naming.class_name(model)}.{path}".rstrip(".")
                for name, tensor in held.items():
                    if tensor is not None and name not in compat.unsaved_buffers(module):
                        found.setdefault(f"{path}.{name}".lstrip("."), []).append(tensor)
        for name, tensors in found.items():
            if len(tensors) == 1:  # namesakes are left to the ledger
                self._write_tensor("buffer", name, tensors[0])

    def _write_tensor(self, what: str, name: str, tensor: Tensor, **more: Any) -> None:
        parts: list[Tensor] = []
        with contextlib.suppress(Exception):  # what cannot be read is left to the updates and the ledger
            parts = list(summaries.plain_parts(tensor))
            count, _, square, pattern = summaries.sums(parts)
            more |= {"count": count, "square": square, "pattern": pattern}
        if parts and "count" in more:
            self._write(what, name, type=LABELS.get(parts[0].dtype), **more)

    def _write(self, what: str, name: str, **fields: Any) -> None:
        self.record.event("carried", {"what": what, "name": name, **fields})
