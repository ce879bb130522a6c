"""The program's modules and parameters, as the trace declares them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from .. import compat, placements
from ..adapters.base import Adapter, Part
from ..record import TensorRecord
from ..tensors import fingerprint, form_of, has_form, has_values, local
from . import naming, settings


@dataclass(eq=False)
class Parameter:
    id: int
    name: str
    part: Part
    holders: list[Node] = field(default_factory=list)
    form: tuple[Any, ...] = ()  # as it was declared, if its own tensor holds its values
    fingerprint: tuple[Any, ...] = ()
    declared: tuple[Any, ...] = ()  # the fingerprint before it was started
    before_forward: tuple[Any, ...] = ()  # the fingerprint when the second step's first pass began
    started: bool = False
    pinned: bool = False  # before that, for a pass without gradients
    stirred: bool = False  # starting changed its values
    stirred_at: int = 0  # autograd's counter then
    read_at: int = 0  # the last step that recorded its weight

    @property
    def values(self) -> Tensor:
        return local(self.part.read())

    @property
    def readable(self) -> bool:
        return has_values(self.part.read())


@dataclass(eq=False)
class Node:
    """A module in its model. It gets an id once the trace needs it."""

    module: nn.Module | None  # None for a tap
    name: str
    parent: Node | None
    children: list[Node] = field(default_factory=list)
    parameters: dict[str, Parameter] = field(default_factory=dict)
    has_parameters: bool = False  # here or below
    id: int = -1
    written: tuple[int, ...] | None = None  # the parameters that its `module` event listed

    def tree(self) -> list[Node]:
        found, waiting = [], [self]
        while waiting:
            found.append(node := waiting.pop())
            waiting += node.children[::-1]
        return found

    def all_parameters(self) -> Iterator[Parameter]:
        return (parameter for node in self.tree() for parameter in node.parameters.values())

    def join(self, name: str) -> str:
        return f"{self.name}.{name}" if self.name else name


def _unwrapped(top: nn.Module) -> nn.Module:
    inner = naming.wrapped(top, at_top=True)
    return top if inner is None else _unwrapped(inner)


class Structure:
    def __init__(self, record: TensorRecord, may_train: Callable[[Iterable[nn.Module]], bool]) -> None:
        self.record, self._may_train = record, may_train
        self.adapters: list[Adapter] = []  # known at the first pass
        self.on_first_use: list[Callable[[nn.Module, int], None]] = []  # with a module's id, before it is recorded
        self.tops: list[Node] = []
        self.parameters: list[Parameter] = []
        self._nodes: dict[int, tuple[nn.Module, Node]] = {}  # wrappers lead to what they wrap
        self._by_tensor: dict[int, Parameter] = {}
        self._taps: dict[tuple[Node | None, str], Node] = {}
        self._unread: dict[int, tuple[str, Tensor]] = {}  # those whose values could not be read, with their names
        self._module_count = 0

    def node(self, module: nn.Module) -> Node | None:
        found = self._nodes.get(id(module))
        return found[1] if found else None

    def parameter(self, tensor: Tensor) -> Parameter | None:
        return self._by_tensor.get(id(tensor))

    def gradient(self, parameter: Parameter) -> Tensor | None:
        """Wherever backward accumulates it, if it can be read."""
        for adapter in self.adapters:
            if (gradient := adapter.gradient(parameter.part)) is not None:
                break
        else:
            gradient = parameter.part.tensor.grad
        with compat.without_function_modes():
            usual = gradient is None or has_form(gradient, parameter.form)
        return gradient if usual or has_values(gradient) else None  # type: ignore[arg-type]

    def adopt(self, module: nn.Module, models: list[list[nn.Module]] | None = None) -> Node:
        """Name `module` and the rest of its model."""
        models = naming.live_models() if models is None else models
        top = naming.top_of(module, models)
        node = self._grow(top, self._top_name(top, models), None)
        if node.parent is None and node not in self.tops:
            self.tops.append(node)
        return self.node(module) or node

    def _top_name(self, top: nn.Module, models: list[list[nn.Module]]) -> str:
        """Empty, unless that would give two weights one name. Then a frozen model yields, even if it runs first."""
        top, claimed = _unwrapped(top), {child.name for other in self.tops for child in other.children}
        name, trained = naming.class_name(top), [_unwrapped(model[0]) for model in models if self._may_train(model)]
        if trained and not self._may_train(naming.descendants(top)) and self.record.follows_format_3():
            claimed |= {child for model in trained for child, _ in compat.children(model)}
            name = f"Frozen{name}"
        names = {child for child, _ in compat.children(top)}
        if (names or not self.tops) and not names & claimed:
            return ""
        taken = sum(other.name.partition("#")[0] == name for other in self.tops)
        return self._name(top, f"{name}#{taken + 1}" if taken else name)

    def _name(self, module: nn.Module, name: str) -> str:
        for adapter in self.adapters:
            name = adapter.name(module, name)
        return name

    def _grow(self, module: nn.Module, name: str, parent: Node | None) -> Node:
        for adapter in self.adapters:
            adapter.meet(module)
        node = self.node(module)
        inner = naming.wrapped(module, at_top=parent is None)
        if inner is not None:
            node = self._grow(inner, name, parent)
        else:
            if node is None:
                node = Node(module, name, parent)
                if parent:
                    parent.children.append(node)
            self._nodes[id(module)] = module, node
            for child_name, child in compat.children(module):
                known = self.node(child)
                if known is None or known.parent is node:
                    self._grow(child, node.join(self._name(child, child_name)), node)
            node.has_parameters = bool(self.parts(module)) or any(child.has_parameters for child in node.children)
        self._nodes[id(module)] = module, node
        return node

    def regrow(self, node: Node) -> None:
        """Take in modules that were attached since the model was named."""
        if node.module is not None:
            self._grow(node.module, node.name, node.parent)

    def parts(self, module: nn.Module | None) -> dict[str, Part]:
        """The parameters that `module` holds itself."""
        if module is None:
            return {}
        # `functional_call` puts computed tensors here for the length of a call.
        own = compat.own_parameters(module).items()
        held = {name: Part(tensor) for name, tensor in own if isinstance(tensor, nn.Parameter)}
        for adapter in self.adapters:
            held = adapter.parts(module, held)
        return held

    def declare(self, nodes: Iterable[Node], only: set[int] | None = None) -> list[Parameter]:
        """Declare the parameters of `nodes` that are new or were replaced, or just those tensors in `only`."""
        found: dict[int, Parameter] = {}
        for node in nodes:
            for name, part in self.parts(node.module).items():
                if (only is None or id(part.tensor) in only) and (parameter := self._hold(node, name, part)):
                    found[parameter.id] = parameter
            if node.parameters:
                self.identify(node)
        return list(found.values())

    def _hold(self, node: Node, name: str, part: Part) -> Parameter | None:
        if not has_values(part.read()):
            self.record.note(f"`{node.join(name)}` was not captured: its values cannot be read")
            self._unread[id(part.tensor)] = node.join(name), part.tensor
            return None
        parameter = self.parameter(part.tensor)
        if parameter is None and name in node.parameters:
            parameter = node.parameters[name]
            if self.record.step == 1:
                self._by_tensor.pop(id(parameter.part.tensor))
                parameter.part = part
                self._by_tensor[id(part.tensor)] = parameter
                self.write(parameter)
        parameter = parameter or self.declare_tensor(node.join(name), part)
        node.parameters[name] = parameter
        if node not in parameter.holders:
            parameter.holders.append(node)
        return parameter

    def report_unreadable(self, updated: Iterable[Tensor] | None = None) -> None:
        """Name the weights that are trained out of sight: among those `updated`, or else in the models."""
        if updated is None:
            updated = [tensor for _, tensor in self._unread.values()] + [p.part.tensor for p in self.parameters]
        for tensor in updated:
            if tensor.grad is None:
                continue
            known = self.parameter(tensor)
            if not (has_values(tensor.grad) and (known or has_values(tensor))):
                name = known.name if known else self._unread.get(id(tensor), (f"a {type(tensor).__name__}",))[0]
                self.record.unreadable(name)

    def declare_tensor(self, name: str, part: Part) -> Parameter:
        parameter = self._by_tensor[id(part.tensor)] = Parameter(len(self.parameters), name, part)
        self.parameters.append(parameter)
        self.write(parameter)
        return parameter

    def write(self, parameter: Parameter) -> None:
        """Declare a parameter, or declare it again, with the values that it has now."""
        part = parameter.part
        fields = {"id": parameter.id, "name": parameter.name, "trainable": part.tensor.requires_grad}
        if held := placements.ranges(part.read()):
            # A complex weight has one more axis.
            fields |= {"whole": [*part.read().shape, 2][: len(held)], "ranges": held}
        self.record.parameter(fields | part.fields, parameter.values)
        parameter.fingerprint = parameter.declared = fingerprint(parameter.values)
        parameter.started = parameter.pinned = parameter.stirred = False
        parameter.read_at, parameter.form = 0, () if part.stored else form_of(part.tensor)

    def identify(self, node: Node) -> int:
        """The module's id. Its event is written at the first use, and again if it has gained a parameter."""
        held = tuple(dict.fromkeys(parameter.id for parameter in node.parameters.values()))
        if node.written == held:
            return node.id
        parent = self.identify(node.parent) if node.parent else -1
        if node.id < 0:
            node.id = self._module_count
            self._module_count += 1
            if node.module is not None:
                for notify in self.on_first_use:
                    notify(node.module, node.id)
        node.written = held
        fields = {"id": node.id, "name": node.name, "class": "tap", "parent": parent, "parameters": held}
        if node.module is not None:
            fields |= {"class": naming.class_name(node.module), "settings": settings.of_module(node.module) or None}
        self.record.event("module", fields)
        return node.id

    def tap(self, name: str, parent: Node | None) -> Node:
        if (parent, name) not in self._taps:
            self._taps[parent, name] = Node(None, parent.join(name) if parent else name, parent)
        return self._taps[parent, name]
