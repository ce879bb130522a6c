"""Gives modules and optimizers the reference's settings in a pinned rerun, and switches dropout off in another."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .. import compat, patches
from ..compat import Function
from ..model.structure import Structure
from ..observe.context import Context, Intervention, Update
from ..observe.randomness import DROPOUTS

RATE_NAMES = re.compile(r"(.*_)?(p?drop(out)?|drop_?path)(_(p|prob|probability|rate|ratio))?")


class PinnedSettings(Intervention):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.structure.on_first_use.append(self._pin_module)

    def _pin_module(self, module: nn.Module, identifier: int) -> None:
        for name, value in self.record.pinned("module", identifier, among=vars(module)).items():
            setattr(module, name, value)

    def before_update(self, update: Update) -> None:
        update.undo.enter_context(self._pinned_groups(update.optimizer))

    @contextlib.contextmanager
    def _pinned_groups(self, optimizer: Optimizer) -> Iterator[None]:
        """Split the groups for one step, so that each tensor gets the settings of its parameter in the reference."""
        own = optimizer.param_groups
        split: dict[tuple[int, str], dict[str, Any]] = {}
        for index, group in enumerate(own):
            for tensor in group["params"]:
                pins = [self.record.pinned("parameter", run.parameter.id) for run in self.masters.runs(tensor)]
                if any(pin != pins[0] for pin in pins):
                    self.record.doubt("mixed_shard", [run.parameter.id for run in self.masters.runs(tensor)])
                pin = {name: value for name, value in (pins[0] if pins else {}).items() if name in group}
                pin = {name: tuple(value) if isinstance(value, list) else value for name, value in pin.items()}
                split.setdefault((index, repr(pin)), group | pin | {"params": []})["params"].append(tensor)
        optimizer.param_groups = list(split.values())
        try:
            yield
        finally:
            optimizer.param_groups = own
            for (index, _), group in split.items():
                if "step" in group:  # fused optimizers count here
                    own[index]["step"] = group["step"]


def switch_dropout_off(structure: Structure) -> None:
    structure.on_first_use.append(_zero_rates)
    patches.connect(no_dropout=_call_with_no_rate)


def _zero_rates(module: nn.Module, _: int) -> None:
    """So that a module's own code and its recorded settings agree with the functions'."""
    drops = isinstance(module, compat.DROPOUT) or re.search("Drop|StochasticDepth", type(module).__name__)
    for name, value in list(vars(module).items()):
        if isinstance(value, float) and 0 < value < 1 and (RATE_NAMES.fullmatch(name) or (drops and name == "p")):
            setattr(module, name, 0.0)


def _call_with_no_rate(name: str, original: Function, *args: Any, **kwargs: Any) -> Any:
    position, keyword, _ = DROPOUTS[name][0]
    args, kwargs = patches.with_argument(args, kwargs, position, keyword, 0.0)
    return original(*args, **kwargs)
