"""The state beside the trained weights: every live module's buffers, untrained models, and what optimizers keep.

It is summed up before the first training pass and after the last ordinary step. No values are stored.
"""

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.optim import Optimizer

from ...recorder.record import Fields
from .. import compat
from ..adapters.base import Adapter, Part
from ..model import masters, naming, summaries
from ..model.structure import Node, Parameter
from ..record import LABELS
from ..tensors import has_values, is_continuous, local, same, sample
from .context import Component, Context

GLANCE = 4096  # values, which show whether a tensor has changed
LARGE = 1 << 20  # a weight with more values is summed again only if a glance shows a change
Key = tuple[int, str]  # a module's id, and a name in it


@dataclass
class Item:
    module: nn.Module
    name: str  # in that module
    path: str  # in its model
    part: Part
    is_buffer: bool

    @property
    def key(self) -> Key:
        return id(self.module), self.name


@dataclass
class Start:
    module: "weakref.ref[nn.Module]"  # another may get its id
    sums: list[float]
    glance: Tensor | None  # of a large weight


def _walk(module: nn.Module, path: str, seen: set[int]) -> Iterator[tuple[nn.Module, str]]:
    """Parents first, each with the start of its tensors' names. A wrapper adds nothing to those."""
    if id(module) not in seen:
        seen.add(id(module))
        yield module, path
        inner = naming.wrapped(module, at_top=not path)
        for name, child in compat.children(module):
            yield from _walk(child, path if child is inner else f"{path}{name}.", seen)


def _buffers(module: nn.Module) -> dict[str, Tensor]:
    return {name: buffer for name, buffer in compat.own_buffers(module).items() if buffer is not None}


def _glance(tensor: Tensor) -> Tensor | None:
    """It stays on its device, so that the host need not wait."""
    with contextlib.suppress(Exception):  # the reason is given when it is summed
        return sample(next(summaries.plain_parts(tensor)), GLANCE)
    return None


def _look_alike(a: Tensor | None, b: Tensor | None) -> bool:
    with contextlib.suppress(Exception):
        return a is not None and b is not None and same(a.cpu().double(), b.cpu().double())
    return False


class Ledger(Component):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._begun = self._written = False
        self._starts: dict[Key, Start] = {}
        self._modules: list[weakref.ref[nn.Module]] = []  # the models that were there at the start
        self._kept: list[object] = []  # since `main` may return before its last step is seen to end
        self._roots: set[Node] = set()
        self._compared: set[Parameter] = set()  # at every step, so they need no entry
        self._glances: dict[Key, Tensor | None] = {}  # at the buffers, before this step's passes
        self._second_glances: dict[Key, Tensor | None] = {}  # after them
        self._glanced_at = 0
        self._in_passes: set[Key] = set()

    def before_pass(self, root: Node) -> None:
        """For a training pass, once its weights have their starting values."""
        if self._written:
            return
        if root not in self._roots:
            self._roots.add(root)
            self._compared.update(root.all_parameters())
        if not self._begun:
            self._begun = True
            self._begin()
        if self._glanced_at < self.record.step:
            self._glanced_at = self.record.step
            self._compare_glances()
            self._glances = dict(self._glance_at_buffers())

    def before_update(self) -> None:
        if self._written:
            return
        if self._glances and not self._second_glances:
            self._second_glances = dict(self._glance_at_buffers())
        others = [parameter for parameter in self.structure.parameters if parameter not in self._compared]
        self._compared.update(parameter for parameter in others if parameter.part.tensor.grad is not None)
        self._kept = [reference() for reference in self._modules]
        self._kept += masters.optimizers() if self.record.step >= self.record.plan.steps else []

    def _compare_glances(self) -> None:
        """Notes which buffers a step's passes have changed: those may follow the number of micro-batches."""
        later, self._second_glances = self._second_glances, {}
        self._in_passes.update(key for key, glance in later.items() if not _look_alike(glance, self._glances.get(key)))

    def write(self, steps: int) -> None:
        """The first call counts."""
        if not self._begun or self._written or not steps:
            return
        self._written = True
        self._compare_glances()
        self.record.event("ledger", {"after": steps})
        for model, trained, items in self._models():
            for item in items:
                if fields := self._describe(item):
                    self.record.event("state", {"model": None if trained else _class_of(model)} | fields)
        for optimizer in masters.optimizers() if self.record.plan.steer and not self.record.plan.twin else ():
            for fields in self._state_of(optimizer):
                self.record.event("state", {"class": _full_name(type(optimizer))} | fields)
        self._starts, self._kept, self._glances = {}, [], {}

    def _state_of(self, optimizer: Optimizer) -> Iterator[Fields]:
        """Quantised state is left to the updates: its blocks follow the shards."""
        for tensor, state in list(optimizer.state.items()):
            runs = self.masters.runs(tensor) if isinstance(tensor, Tensor) and isinstance(state, dict) else []
            for key, held in state.items() if runs else ():
                value = torch.tensor(float(held), device="cpu") if type(held) in (int, float) else held
                if not isinstance(value, Tensor) or not is_continuous(value) or not has_values(value):
                    continue
                per_value = value.shape == tensor.shape and local(value).numel() == local(tensor).numel()
                for run in runs if per_value or runs[0].count == runs[0].parameter.values.numel() else ():
                    part = run.of(local(value)) if per_value else local(value)
                    if part.numel() and (per_value or len(runs) == 1):
                        place = {"parameter": run.parameter.id, "per_value": per_value or None}
                        yield {"name": str(key), **place, "type": _type_of(part), "sums": summaries.sums([part])}

    def _begin(self) -> None:
        for model, _, items in self._models():
            self._modules.append(weakref.ref(model))
            for item in items:
                with contextlib.suppress(Exception):  # the reason is given at the end
                    sums = summaries.sums(list(summaries.plain_parts(item.part.read())))
                    glance = _glance(item.part.read()) if sums[0] > LARGE and not item.is_buffer else None
                    self._starts[item.key] = Start(weakref.ref(item.module), sums, glance)

    def _glance_at_buffers(self) -> Iterator[tuple[Key, Tensor | None]]:
        for (identity, name), start in self._starts.items():
            module = None if (identity, name) in self._in_passes else start.module()
            if module is not None and (buffer := _buffers(module).get(name)) is not None:
                yield (identity, name), _glance(buffer)

    def _models(self) -> Iterator[tuple[nn.Module, bool, list[Item]]]:
        """Each live model, whether it is trained, and its state. What two models share belongs to a trained one."""
        held = (tensor for one in masters.optimizers() for group in one.param_groups for tensor in group["params"])
        self._compared.update(run.parameter for tensor in held for run in self.masters.runs(tensor))
        trained = {id(node.module) for parameter in self._compared for node in parameter.holders}
        trained |= {id(root.module) for root in self._roots}
        models = [(any(id(module) in trained for module in model), model[0]) for model in naming.live_models()]
        # The record's own adapters must not meet a model that takes no part in training.
        adapters = [type(adapter)() for adapter in self.adapters if adapter.shards_weights]
        modules: set[int] = set()
        tensors = {id(parameter.part.tensor): parameter.part.tensor for parameter in self._compared}
        for is_trained, top in sorted(models, key=lambda model: not model[0]):
            items = []
            for module, path in _walk(top, "", modules):
                for item in self._items(module, path, adapters):
                    if id(item.part.tensor) not in tensors:
                        tensors[id(item.part.tensor)] = item.part.tensor
                        items.append(item)
            yield top, is_trained, items

    def _items(self, module: nn.Module, path: str, adapters: list[Adapter]) -> Iterator[Item]:
        # `functional_call` puts computed tensors here for the length of a call.
        kind = Tensor if isinstance(module, ScriptModule) else nn.Parameter
        parts = {
            name: Part(tensor) for name, tensor in compat.own_parameters(module).items() if isinstance(tensor, kind)
        }
        for adapter in adapters:
            with contextlib.suppress(AttributeError):  # a wrapper that was never finished, or was taken apart
                adapter.meet(module)
                parts = adapter.parts(module, parts)
        node = self.structure.node(module)
        for name, part in parts.items():
            if node is None or node.parameters.get(name) not in self._compared:
                yield Item(module, name, path + name, part, is_buffer=False)
        for name, buffer in _buffers(module).items():
            yield Item(module, name, path + name, Part(buffer), is_buffer=True)

    def _describe(self, item: Item) -> Fields | None:
        """None if this rank holds none of it."""
        fields: Fields = {
            "name": item.path,
            "class": _full_name(type(item.module)),
            "buffer": item.is_buffer or None,
            "unsaved": item.name in compat.unsaved_buffers(item.module) or None,
            "in_passes": item.key in self._in_passes or None,
        }
        start = self._starts.get(item.key)
        start = start if start and start.module() is item.module and start.sums[0] else None
        try:
            tensor = item.part.read()
            parts = list(summaries.plain_parts(tensor))
            if not any(part.numel() for part in parts):
                return None
            unchanged = start and start.glance is not None and _look_alike(start.glance, _glance(tensor))
            sums = start.sums if start and unchanged else summaries.sums(parts)
        except Exception as error:  # a tensor's subclass runs the program's own code
            return fields | {"unreadable": str(error).partition("\n")[0] or type(error).__name__}
        form = {"type": _type_of(parts[0]), "sizes": list(parts[0].shape)}
        return fields | form | {"sums": sums, "start": start.sums if start else None}


def _type_of(tensor: Tensor) -> str:
    return LABELS.get(tensor.dtype, "u8").upper().replace("FP", "F")  # fp8 counts as bytes


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def _class_of(model: nn.Module) -> str:
    inner = naming.wrapped(model, at_top=True)
    return naming.class_name(model) if inner is None or _buffers(model) else _class_of(inner)
