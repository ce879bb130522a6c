"""Tells the passes of a frozen model, such as a teacher or a VAE, from those of a trained one."""

from collections import Counter

from ...recorder.tokens import RECORDED_ROUNDS
from ..model import masters
from ..model.structure import Node
from .context import Component, Context


def _is_frozen(root: Node, with_gradients: bool) -> bool:
    modules = [node.module for node in root.tree() if node.module is not None]
    trains = masters.asking_for_gradients if with_gradients else masters.may_train
    return root.has_parameters and not trains(modules)


class FrozenModels(Component):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._frozen: dict[tuple[Node, bool], bool] = {}
        self._passes: Counter[tuple[Node, int]] = Counter()  # by step

    def takes_part(self, root: Node, with_gradients: bool) -> bool:
        """Only a model that every step calls can feed training, so others are let go."""
        step, key = self.record.step, (root, with_gradients)
        if step == 1 and key not in self._frozen and masters.optimizers() and not self.record.plan.audit:
            self._frozen[key] = self.record.follows_parts() and _is_frozen(root, with_gradients)
        if not self._frozen.get(key) or not (step == 1 or 0 < self._passes[root, step - 1] <= RECORDED_ROUNDS):
            return False
        self._passes[root, step] += 1
        return self._passes[root, step] <= RECORDED_ROUNDS
