"""Tells the passes of a frozen model, such as a teacher or a VAE, from those of a trained one."""

from collections import Counter

from torch import nn

from ...recorder.tokens import RECORDED_ROUNDS
from ..model import masters
from ..model.structure import Node
from .context import Component, Context


class FrozenModels(Component):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._frozen: dict[tuple[Node, bool], bool] = {}
        self._passes: Counter[tuple[Node, int]] = Counter()  # by step

    def takes_part(self, root: Node, with_gradients: bool) -> bool:
        """Only a model that every step calls can feed training, so others are let go."""
        step, key = self.record.step, (root, with_gradients)
        if step == 1 and key not in self._frozen and masters.optimizers():
            self._frozen[key] = self.record.call("follows_frozen") and self._is_frozen(root, with_gradients)
        if not self._frozen.get(key) or not (step == 1 or 0 < self._passes[root, step - 1] <= RECORDED_ROUNDS):
            return False
        self._passes[root, step] += 1
        return self._passes[root, step] <= RECORDED_ROUNDS

    def _is_frozen(self, root: Node, with_gradients: bool) -> bool:
        """Many programs leave a teacher's `requires_grad` on. Master copies hide whose weights an optimizer has."""
        weights = [part.tensor for node in root.tree() for part in self.structure.parts(node.module).values()]
        could_train = {id(weight) for weight in weights if weight.requires_grad}
        if not could_train or with_gradients:
            return bool(weights) and not could_train
        held = (tensor for one in masters.optimizers() for group in one.param_groups for tensor in group["params"])
        return all(isinstance(tensor, nn.Parameter) and id(tensor) not in could_train for tensor in held)
