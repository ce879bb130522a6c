"""Tells which passes may feed a step although it does not train their model: a teacher's, a VAE's, a GAN's."""

from collections import Counter
from enum import Enum

from ...recorder.tokens import RECORDED_ROUNDS
from ..model import masters
from ..model.structure import Node
from .context import Component, Context

MOST_RESTING = 8  # passes in a step; more are an evaluation


class Role(Enum):
    FROZEN = "frozen"  # no optimizer trains it
    RESTING = "resting"  # some optimizer trains only other models


def _role_of(root: Node, with_gradients: bool) -> Role | None:
    modules = [node.module for node in root.tree() if node.module is not None]
    asking = masters.asking_for_gradients(modules)
    if not root.has_parameters or (with_gradients and asking):
        return None
    trains = [masters.may_hold(optimizer, asking) for optimizer in masters.optimizers()]
    return Role.FROZEN if not any(trains) else None if all(trains) else Role.RESTING


class FrozenModels(Component):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._roles: dict[tuple[Node, bool], Role | None] = {}
        self._passes: Counter[tuple[Node, int]] = Counter()  # by step

    def role(self, root: Node, with_gradients: bool) -> Role | None:
        """A frozen model that misses a round of the optimizers' steps is only being evaluated, and is let go."""
        step, key, turns = self.record.step, (root, with_gradients), len(masters.optimizers())
        if key not in self._roles and turns and not self.record.plan.audit:
            self._roles[key] = _role_of(root, with_gradients) if self.record.follows_format_3() else None
        role = self._roles.get(key)
        if role is Role.FROZEN and step > 1:
            role = role if any(self._passes[root, step - 1 - back] for back in range(turns)) else None
        self._passes[root, step] += role is not None
        return role if self._passes[root, step] <= (RECORDED_ROUNDS if role is Role.FROZEN else MOST_RESTING) else None
