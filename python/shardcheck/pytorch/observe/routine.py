"""After its first step, a run with sketches watches a small repeated module from outside only.

Sketches of outputs only tell a closer look where to begin, and that keeps a dozen weights before the first wrong one.
"""

from collections import Counter

from ..model.structure import Node
from .context import Component

MOST_WEIGHTS = 12  # as MOST_BEFORE in src/diagnose/focus.c


class Shortcuts(Component):
    def begin_step(self) -> None:
        """For each step but the first, while the calls of the one before are still known."""
        record, routine = self.record, self.progress.routine
        if record.sketches() and not routine.begun:
            routine.begun, routine.inner = True, self._inner()
        if routine.draws or routine.recomputes or record.plan.pins or record.step == record.plan.focus_step:
            routine.unwatched = set()
        elif record.step > record.plan.steps:
            routine.unwatched = {id(node.module) for node in routine.inner if not record.bypasses(node.id)}
        elif not routine.unwatched:
            routine.unwatched = {id(node.module) for node in routine.inner}

    def _inner(self) -> list[Node]:
        routine, called = self.progress.routine, self.progress.calls
        classes = Counter(type(node.module) for node in called)
        repeated = (node for node in called if node.parent and node.children and classes[type(node.module)] > 1)
        small = (node for node in repeated if len(set(node.all_parameters())) <= MOST_WEIGHTS)
        return [
            node
            for node in {node for outer in small for node in outer.tree()[1:]}
            if node in called
            and node not in routine.needed
            and node.id not in routine.first_in_backward
            and routine.lasting.issuperset(node.parameters.values())
        ]
