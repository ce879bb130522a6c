"""Opens the record at the first pass, ends each step, and closes the record after the last.

The steps before `--from-step`, and all those of a replica watch, are skipped: they are only counted.
"""

from collections.abc import Callable

import torch

from .. import compat, patches
from ..model import masters
from ..record import rank_and_world
from .by_hand import HandUpdates
from .context import Accumulation, Component, Context, Update, guarded
from .epochs import Epochs
from .ledger import Ledger
from .replicas import ReplicaWatch
from .routine import Shortcuts
from .seams import Seams
from .weights import Weights


class Steps(Component):
    def __init__(self, context: Context, weights: Weights, by_hand: HandUpdates) -> None:
        super().__init__(context)
        self.weights, self.by_hand = weights, by_hand
        self.ledger, self.seams, self.shortcuts = Ledger(context), Seams(context), Shortcuts(context)
        self._watch = ReplicaWatch(self.record.plan) if self.record.plan.watch_replicas else None
        self.epochs = Epochs(context)
        self._first_step: int | None = None if self.record.plan.from_step < 0 else self.record.plan.from_step
        self.skipping = self._watch is not None or self._first_step not in (0, 1)
        self._looked_at = self._called_at = 0  # the last skipped steps with a training pass, and with any call
        self.skipped = 0  # how many such steps have begun
        self._updated: set[tuple[int, ...]] = set()  # in the last of them
        self.when_opened: Callable[[], None] = lambda: None

    def skips_pass(self) -> bool:
        """Called as a module is entered. The first one after the skipped steps is recorded."""
        if self.skipping and self.progress.update is None and not compat.in_backward():
            self._updated.clear()
            if self._watch is None:
                self._follow_epochs(self.skipped + 1)
                self.skipping = self._first_step is None or self.skipped + 1 < self._first_step or self.record.is_over
        return self.skipping

    def _follow_epochs(self, step: int) -> None:
        whole, self._called_at = self._called_at < step, step
        if torch.is_grad_enabled() and not self.epochs.fetching and not self.record.is_over:
            self.epochs.before_pass(step)
            if self._first_step is None and self._looked_at < step:
                self._first_step = self.epochs.first_step_near_end(whole)
            self._looked_at = step

    def before_skipped_update(self, update: Update) -> None:
        first, update.begun = not update.begun, True
        if update.overflowed():
            return
        if first and self._begins_step(update) and self._watch is not None:
            self._watch.read(self.skipped - 1)
        for intervention in self.interventions:
            intervention.before_skipped_update(update)

    def _begins_step(self, update: Update) -> bool:
        """A step ends at the next pass, or when the same tensors are updated again. DeepSpeed goes group by group."""
        updated = tuple(id(tensor) for group in update.optimizer.param_groups for tensor in group["params"][:1])
        if updated and updated in self._updated:
            self._updated.clear()
        first = not self._updated
        self._updated.add(updated)
        self.skipped += first
        return first

    def open(self) -> bool:
        """Only a pass opens the record: launchers and data workers import PyTorch too, but run no model."""
        if not self.record.is_open and not self.record.is_over and not self.skips_pass():
            try:
                if self.seams.ready():
                    self.record.open(*rank_and_world())
                    self.when_opened()
            except Exception as error:
                self.record.fail(error)
        return self.record.is_open

    def end_step_if_over(self) -> None:
        if self.record.stepped or self.by_hand.updated():
            if self.record.step >= self.record.plan.steps:
                self.ledger.write(self.record.step)
            self.record.end_step()
            self.shortcuts.begin_step()
            self.progress.calls.clear()
            self.progress.accumulation = Accumulation()

    @guarded
    def finish(self, at_exit: bool = False) -> None:
        """Read the weights that no forward has, and close."""
        self.end_step_if_over()
        if at_exit and self.progress.gathers_late:
            text = "the last update was not seen: the program ended before the forward that gathers its weights"
            self.record.note(text)
        elif self.record.step > 1:
            self.weights.read(self.structure.parameters)
        if patches.met_unknown_capture:
            self.record.event("graph", {"use": "hidden"})
        self._report_optimizers()
        self.seams.mark()
        self.ledger.write(self.record.step - 1)
        self.record.close()

    def _report_optimizers(self) -> None:
        """With these the judge can tell whether the steps have reached every optimizer."""
        for optimizer in masters.optimizers() if self.record.step > 1 else ():
            trained = [tensor for group in optimizer.param_groups for tensor in group["params"] if tensor.requires_grad]
            known = [parameter.id for tensor in trained if (parameter := self.structure.parameter(tensor))]
            if known:
                self.record.event("holds", {"class": type(optimizer).__name__, "parameters": known})
