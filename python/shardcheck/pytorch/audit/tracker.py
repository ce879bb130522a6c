"""Follows the operations of one pass, so that a tensor of the program's own pass can be found again in a replay.

What the program computes without a gradient from tensors that have one is a *cut*: a stop-gradient. Backward takes it
for a constant, so a replay with moved weights gets its first value back.
"""

import math
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import compat, patches
from ..patches import argument
from ..tensors import first_floating, has_values, local, overwrite
from .scalars import Scalars

Site = tuple[Any, ...]  # a call of a module, a kind of operation, and which of those in that call
Edge = tuple[Any, int]
# They move weights about without a gradient, and mean no stop-gradient by it.
FRAMEWORKS = (os.path.join("torch", "distributed"), os.path.join("nn", "parallel"), os.sep + "deepspeed" + os.sep)
HIDES_A_CUT = re.compile("gumbel_softmax|fake_quant")  # operations with a straight-through estimator inside
POOLS = re.compile(r"(adaptive_)?max_pool[123]d")
DATA: Any = Tensor.data
BOUNDARY = os.path.join(os.path.dirname(__file__), "passes.py")  # where each module's call passes through


@dataclass
class Cuts:
    gathered: Container[int] = ()  # weights that get their gradient by hand, as no graph reaches them
    values: dict[Site, Any] = field(default_factory=dict)
    # For the output of a straight-through function: its input, the first values of both, and the slope.
    lines: dict[Site, tuple[Site, Tensor, Tensor, Tensor]] = field(default_factory=dict)
    held: bool = False  # else they are being collected


def own_function(node: Any) -> type | None:
    """The function that made a node, if its backward is not PyTorch's own, or runs the program's code."""
    kind = compat.function_class(node)
    if kind is None or "c10d" in kind.__name__:  # a collective's output cannot be read yet
        return None
    return (
        kind if not kind.__module__.startswith("torch.") or re.search("Checkpoint|Generated", kind.__name__) else None
    )


def _in_framework() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and (path := frame.f_code.co_filename) != BOUNDARY:
        if any(part in path for part in FRAMEWORKS):
            return True
        frame = frame.f_back
    return False


def _is_own_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.requires_grad and not _in_framework()


def _tensors(values: tuple[Any, ...]) -> list[Tensor]:
    items = (item for value in values for item in (value if isinstance(value, (tuple, list)) else (value,)))
    return [item for item in items if isinstance(item, Tensor)]


class Tracker(TorchFunctionMode):
    def __init__(self, wanted: Container[Site] = (), cuts: Cuts | None = None) -> None:
        super().__init__()
        self.wanted, self.cuts = wanted, cuts
        self.sites: dict[Edge, Site] = {}
        self.values: dict[Site, Tensor] = {}  # of those that are wanted
        self.finer: dict[Site, Tensor | None] = {}  # the same, if they are scalars that have a finer form
        self.communicating: set[int] = set()  # the sequence numbers of functions whose forward ran a collective
        self.functions: set[type] = set()  # the program's own, with a backward
        self.communicates = False
        self.doubts: set[str] = set()
        self.on_output: Callable[[Site, nn.Module, Tensor], None] | None = None
        self.first = compat.next_sequence_number()
        self._calls: list[Site] = [()]
        self._scalars = Scalars()
        self._counts: Counter[Any] = Counter()
        self._collectives, self._function = compat.count_collectives(), -1
        self._busy, self._compiled_depth = False, patches.compiled_depth if cuts is None else math.inf

    def _next(self, *what: Any) -> Site:
        self._counts[what] += 1
        return *what, self._counts[what]

    def aside(self, run: Callable[[], Any], busy: bool = True) -> Any:
        """For the observers, and other code of ours, in the midst of the pass."""
        before, self._busy = self._busy, busy
        try:
            return run()
        finally:
            self._busy = before

    def call(self, run: Callable[[], Any], module: nn.Module) -> Any:
        # A module with nothing in it may be made anew in each pass, as losses and activations often are.
        is_bare = not compat.own_parameters(module) and next(module.children(), None) is None
        call = self._next(self._calls[-1], type(module)) if is_bare else self._next(id(module))
        # DDP itself only broadcasts its buffers.
        counts = len(self._calls) < 3 and not isinstance(module, nn.parallel.DistributedDataParallel)
        collectives = counts and compat.count_collectives()
        self._calls.append(call)
        try:
            result = self.aside(run, busy=False)
        finally:
            self._calls.pop()
        self.communicates |= counts and compat.count_collectives() != collectives
        if self.on_output:
            with compat.without_function_modes(), compat.quiet():
                if (output := first_floating(result)) is not None:
                    self.on_output(call, module, output)
        return result

    def see(self, tensor: Tensor, site: Site | None = None) -> None:
        if tensor.is_leaf:
            site = ("weight", id(tensor))
            if (
                site not in self.wanted
                or site in self.values
                or not (compat.in_function_forward() and has_values(tensor))
            ):
                return
        else:
            try:
                node = tensor.grad_fn
            except RuntimeError:  # a view that was changed behind autograd's back
                return
            if node is None or compat.sequence_number(node) < self.first:
                return
            if site is None and (node, tensor.output_nr) in self.sites:
                return
            site = self.sites[node, tensor.output_nr] = site or self._next(self._calls[-1], node.name())
            if kind := own_function(node):
                self.functions.add(kind)
            if "CppNode" in node.name():
                self.doubts.add("function")
        if site in self.wanted and has_values(tensor):
            if self.cuts and (line := self.cuts.lines.get(site)) and line[0] in self.values:
                source, x, y, slope = line
                if len(x) == self.values[source].numel() == local(tensor).numel():
                    overwrite(tensor, y + slope * (self.values[source].reshape(-1) - x))
            self.values[site] = local(tensor).clone()
            self.finer[site] = self._scalars.finer(self.values[site])

    def note_collectives(self, waited: bool = False) -> None:
        count = compat.count_collectives()
        function = compat.next_sequence_number() - 1 if compat.in_function_forward() else -1
        if count != self._collectives or waited:
            self.communicating.add(function if self._function < 0 else self._function)
        self._collectives, self._function = count, function

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if compat.is_compiling() or self._busy or patches.compiled_depth > self._compiled_depth:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "__get__" and func != DATA.__get__:
            return func(*args, **kwargs)
        with compat.without_function_modes(), compat.quiet():
            live = [tensor for tensor in _tensors((*args, *kwargs.values())) if tensor.requires_grad]
            if self.cuts is None:
                self.note_collectives()
            for tensor in live:
                self.see(tensor)
            if func == DATA.__set__ and self.cuts and self.cuts.held and _is_own_weight(args[0]):
                return None  # `weight.data = weight.data.to(...)` would put the held values back
            kinked = local(live[0]).clone() if self.cuts and live and name in ("relu", "relu_") else None
            finer = self._scalars.arithmetic(func, name, args, kwargs) if live else None
        result = func(*args, **kwargs)
        if self.cuts is None:
            self.note_collectives(waited=name.startswith("wait_tensor"))
        if not live:
            return result
        with compat.without_function_modes(), compat.quiet():
            if self.cuts and kinked is not None and result.requires_grad:
                self._same_side(self.cuts, kinked, result)
            if self.cuts and self.wanted and (summed := Scalars.reduction(func, name, result, args, kwargs)):
                finer = summed[0] * self.cuts.values.setdefault(self._next(self._calls[-1], "factor"), summed[1])
            self._scalars.keep(result, finer)
            if self.cuts and POOLS.fullmatch(name) and args and type(result) is Tensor and result.requires_grad:
                self._same_maxima(self.cuts, name, result, args, kwargs)
            for tensor in _tensors((result,)):
                self.see(tensor)
            if name == "register_hook" and not _in_framework():
                self.doubts.add("hook")
            if HIDES_A_CUT.search(name) or (name == "backward" and not compat.in_function_forward()):
                self.doubts.add("hidden")
            if self.cuts is None or compat.in_function_forward():
                return result
            if name == "embedding" and result.requires_grad:
                return self._without_padding(self.cuts, result, args, kwargs)
            if name == "topk" and result[0].requires_grad:
                return self._same_choice(self.cuts, result, args, kwargs)
            return self._cut(self.cuts, name, result, live, args)

    def _cut(self, cuts: Cuts, name: str, result: Any, live: list[Tensor], args: Any) -> Any:
        in_place = bool(args) and result is args[0]
        writes = name == "__set__" or (not torch.is_grad_enabled() and (name.endswith("_") and in_place))
        if writes and args[0].requires_grad and not _in_framework():
            self.doubts.add("written")
        is_cut = not result.requires_grad if isinstance(result, Tensor) else isinstance(result, float)
        is_cut |= name in ("tolist", "numpy")
        if isinstance(result, tuple) and result:  # as `topk` gives
            is_cut = all(isinstance(item, Tensor) and not item.requires_grad for item in result)
        only_its_shape = (name.startswith("new_") or name.endswith("_like")) and len(live) == 1
        if not is_cut or (only_its_shape and not (args and args[0] is not live[0])) or _in_framework():
            return result
        if all(id(tensor) in cuts.gathered for tensor in live):
            return result
        site, tensors = self._next(self._calls[-1], name), _tensors((result,))
        if not cuts.held:
            cuts.values[site] = [tensor.clone() for tensor in tensors] if tensors else result
            return result
        first = cuts.values.get(site)
        if first is None or not tensors:
            return result if first is None else first
        if [tensor.shape for tensor in first] != [tensor.shape for tensor in tensors]:
            return result
        if in_place:
            overwrite(result, first[0])
            return result
        return first[0].clone() if isinstance(result, Tensor) else type(result)([t.clone() for t in first])

    def _same_side(self, cuts: Cuts, given: Tensor, result: Tensor) -> None:
        """Inputs that cross a ReLU's kink would blur the slope."""
        active = cuts.values.setdefault(self._next(self._calls[-1], "relu"), given > 0)
        if cuts.held and active.shape == given.shape:
            overwrite(result, given * active)

    def _same_maxima(self, cuts: Cuts, name: str, result: Tensor, args: Any, kwargs: dict[str, Any]) -> None:
        """So would a window whose largest value is another one now."""
        site, given = self._next(self._calls[-1], "pool"), local(args[0])
        if not cuts.held:
            cuts.values[site] = getattr(nn.functional, name)(given, *args[1:], **kwargs | {"return_indices": True})[1]
        elif (first := cuts.values.get(site)) is not None and first.shape == local(result).shape:
            axis = -int(name[-2])
            overwrite(result, given.flatten(axis).gather(-1, first.flatten(axis)))

    def _same_choice(self, cuts: Cuts, result: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A router's choice has no gradient either."""
        first = cuts.values.setdefault(self._next(self._calls[-1], "topk"), result[1].clone())
        if cuts.held and first.shape == result[1].shape:
            scores = local(argument(args, kwargs, 0, "input"))
            overwrite(result[0], scores.gather(argument(args, kwargs, 2, "dim", -1), local(first)))
            overwrite(result[1], first)
        return result

    def _without_padding(self, cuts: Cuts, result: Tensor, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """An embedding's padding row gets no gradient."""
        padding = argument(args, kwargs, 2, "padding_idx")
        if argument(args, kwargs, 3, "max_norm") or argument(args, kwargs, 5, "scale_grad_by_freq"):
            self.doubts.add("written")
        if not isinstance(padding, int) or not isinstance(weight := argument(args, kwargs, 1, "weight"), Tensor):
            return result
        site, values = self._next(self._calls[-1], "padding"), local(result)
        rows = local(argument(args, kwargs, 0, "input")) == padding % len(weight)
        if rows.shape == values.shape[:-1]:
            if not cuts.held:
                cuts.values[site] = rows, values[rows]
            elif site in cuts.values and torch.equal(cuts.values[site][0], rows):
                values[rows] = cuts.values[site][1]
        return result
