"""Records batch data: a pass's arguments, the targets of loss functions, and the caller's variables."""

import functools
import inspect
import os
import sys
import sysconfig
from collections import UserDict, deque
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from .. import compat, patches
from ..compat import Function
from ..model.structure import Node
from ..tensors import has_values, is_continuous, local, memory_of, walk
from .context import Component, Context, Pass, guarded

NO_SETTINGS = ("reduction", "size_average", "reduce")
MAX_FRAMES = 4
MAX_LOCALS = 8
MAX_LOCAL_ELEMENTS = 1 << 22
REMEMBERED = 512

LIBRARIES = (
    os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep,
    os.path.dirname(torch.__file__) + os.sep,
    sysconfig.get_path("stdlib") + os.sep,
    "<frozen",
)

_received: set[int] = set()  # the sizes of floating tensors that came from other ranks
_signature = functools.cache(inspect.signature)


def was_received(count: int) -> bool:
    """Whether a floating tensor of this many values has come from another rank."""
    return count in _received


def _receive(original: Function, *args: Any, **kwargs: Any) -> Any:
    tensor = patches.argument(args, kwargs, 0, "tensor")
    if not compat.is_compiling() and isinstance(tensor, Tensor) and is_continuous(tensor):
        _received.add(tensor.numel())
        compat.receives += 1
    return original(*args, **kwargs)


def user_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        path = frame.f_code.co_filename
        if not path.startswith(LIBRARIES) and "-packages" + os.sep not in path:
            yield frame
        frame = frame.f_back


def _may_load(value: Any) -> bool:
    """A mapping that is no dictionary, such as NumPy's archive, may read a whole data set when asked for its items."""
    return issubclass(type(value), Mapping) and not issubclass(type(value), (dict, UserDict))


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    values = local(tensor)
    return values.data_ptr(), values.shape, values.stride(), values.dtype


class _Storages:
    """Recently seen memory, held weakly so that an address is never mistaken for a later tensor's."""

    def __init__(self) -> None:
        self._references: deque[StorageWeakRef] = deque(maxlen=REMEMBERED)

    def add(self, tensor: Tensor) -> None:
        self._references.append(StorageWeakRef(local(tensor).untyped_storage()))

    def __contains__(self, tensor: Tensor) -> bool:
        memory = memory_of(tensor)
        return any(reference.cdata == memory for reference in self._references)


class Batches(Component):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._roots = 0  # since the batch entered: the passes that began with no gradient, such as a teacher's
        self._entries: set[Node] = set()
        self._data, self._computed = _Storages(), _Storages()
        self._sizes: set[int] = set()  # of training data; a first stage may later receive gradients as large
        self._in_loss = False
        self._trains = False  # some pass since the last backward
        self._was_frozen = False  # the latest pass
        self._after_frozen = False  # it is the first that trains, and what it reads may be a frozen model's work
        self._rows = 0  # of the first batch
        patches.connect(loss=self._loss, receive=_receive)

    def _loss(self, name: str, original: Function, *args: Any, **kwargs: Any) -> Any:
        if not self.record.is_open or self._in_loss:  # a tensor subclass calls the function a second time
            return original(*args, **kwargs)
        try:
            bound = _signature(original).bind(*args, **kwargs)
        except TypeError:
            return original(*args, **kwargs)
        bound.apply_defaults()
        self._label(name, bound.arguments)
        self._in_loss = True
        try:
            return original(*bound.args, **bound.kwargs)
        finally:
            self._in_loss = False

    @guarded
    def _label(self, name: str, arguments: dict[str, Any]) -> None:
        names = [key for key, value in arguments.items() if isinstance(value, (int, float)) and key not in NO_SETTINGS]
        arguments.update(self.record.pinned("label", among=names))
        current, scores, target = self.progress.latest, arguments["input"], arguments["target"]
        if current is None or current.id < 0 or self.record.stepped or compat.in_backward():
            return
        self.sources.call("loss")
        if self.record.plan.parts and scores.dim():
            self._keep_first_part(target, len(scores) * self.record.plan.parts)
        if isinstance(target, Tensor) and self.is_data(target, trusted=self._roots == 1 or self._after_frozen):
            classes = scores.shape[min(1, scores.dim() - 1)] if name in ("cross_entropy", "nll_loss") else None
            settings = {key: arguments[key] for key in names}
            fields = {"pass": current.id, "slot": name, "classes": classes, "settings": settings or None}
            self.record.batch("label", fields | {"derived": self._may_be_derived(target) or None}, target)

    def enters(self, current: Pass) -> bool:
        """Whether this pass is where a batch enters the model."""
        first, root = self.progress.expects_batch, current.root
        if first and current.fresh:
            self._entries.add(root)
        self._trains &= not first
        trains = current.training and not current.frozen
        self._after_frozen = self._was_frozen and not first and trains and not self._trains and current.fresh
        self._was_frozen, self._trains = current.frozen, self._trains or trains
        self.progress.expects_batch = False
        self._roots = 1 if root in self._entries else self._roots + current.fresh
        return root in self._entries

    def _may_be_derived(self, tensor: Tensor) -> bool:
        """It is data only if the frozen models turn out to have been evaluated, and not to feed the step."""
        return self._after_frozen and not self.is_data(tensor, trusted=False)

    def is_data(self, tensor: Tensor, trusted: bool) -> bool:
        """A floating tensor may come from modules by way of other operations, so it needs a reason to be `trusted`."""
        if tensor.requires_grad or isinstance(tensor, nn.Parameter) or not has_values(tensor):
            return False
        if not is_continuous(tensor):
            return True
        if tensor in self._computed or (was_received(tensor.numel()) and tensor.numel() not in self._sizes):
            return False
        return trusted or tensor in self._data

    def remember_outputs(self, result: Any) -> None:
        for _, tensor in walk(result):
            if is_continuous(tensor) and has_values(tensor) and tensor not in self._data:
                self._computed.add(tensor)

    def data_among(self, arguments: list[tuple[str, Tensor]], at_entry: bool) -> list[tuple[str, Tensor]]:
        return [(slot, tensor) for slot, tensor in arguments if tensor.dim() and self.is_data(tensor, at_entry)]

    def record_inputs(self, current: Pass, arguments: list[tuple[str, Tensor]], at_entry: bool) -> None:
        at_entry |= self._after_frozen
        given = self.data_among(arguments, at_entry)
        leading = next((t for _, t in given or arguments if t.dim() and has_values(t)), None)
        if leading is not None and (at_entry or not self._entries):
            given += self._locals(len(local(leading)), {_identity(tensor) for _, tensor in given})
        if self.record.plan.parts and leading is not None:
            self._rows = self._rows or len(leading)
            for _, tensor in (*arguments, *given):
                self._keep_first_part(tensor, self._rows)
        for slot, tensor in given:
            if not (derived := self._may_be_derived(tensor)):
                self._data.add(tensor)
            if torch.is_grad_enabled() and is_continuous(tensor):
                self._sizes.add(tensor.numel())
            self.record.batch("input", {"pass": current.id, "slot": slot, "derived": derived or None}, tensor)

    def _keep_first_part(self, batch: Tensor, rows: int) -> None:
        if type(batch) is Tensor and not batch.requires_grad and batch.shape[:1] == (rows,):
            batch.data = batch.data[: rows // self.record.plan.parts]

    def _locals(self, rows: int, seen: set[tuple[Any, ...]]) -> list[tuple[str, Tensor]]:
        """This is how the labels of a hand-written loss are seen, and pinned."""
        found: dict[str, Tensor] = {}
        for frame, _ in zip(user_frames(), range(MAX_FRAMES), strict=False):
            for name, value in list(frame.f_locals.items()):
                for path, tensor in () if name.startswith("_") or _may_load(value) else walk(value, name, depth=1):
                    if len(found) == MAX_LOCALS or f"local:{path}" in found or not self.is_data(tensor, trusted=True):
                        continue
                    fits = tensor.dim() and len(local(tensor)) == rows and tensor.numel() <= MAX_LOCAL_ELEMENTS
                    if fits and _identity(tensor) not in seen:
                        seen.add(_identity(tensor))
                        found[f"local:{path}"] = tensor
        return list(found.items())
