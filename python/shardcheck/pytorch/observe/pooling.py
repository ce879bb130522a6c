"""Reads from a loss's graph whether it is more than a sum over the rows of its batch. Nothing is computed."""

import math
import re
from typing import Any

from torch import nn

from .. import compat

MOST_NODES = 256  # a loss has fewer
# Operators by the names of their nodes. A function of the program's is most often a wrapper or a fused loss.
MOVES = re.compile(
    r"(View|UnsafeView|Reshape\w*|T|Transpose|Permute|Squeeze|Unsqueeze|Expand|Select|Slice|Split\w*|Unbind|Cat|Stack"
    r"|Index\w*|Gather|Masked\w+|Where|Clone|Alias|ToCopy|Add|Sub|Rsub|Neg)Backward\d|\w+Backward"
)
TOTALS = re.compile(r"(Sum|Nansum|Mean|Dot|\w*Loss\w*|\w*CrossEntropy\w*)Backward\d")
PRODUCTS = ("MulBackward", "DotBackward", "MmBackward")


def _weight_behind(node: Any) -> nn.Parameter | None:
    """If the node is a function of that alone. A lookup reads the batch too."""
    while len(node.next_functions) == 1 and not node.name().startswith(("Embedding", "Index")):
        if (node := node.next_functions[0][0]) is None:
            return None
    weight = getattr(node, "variable", None)
    return weight if isinstance(weight, nn.Parameter) else None


def _is_linear(node: Any, operands: int) -> bool:
    name = node.name()
    if name.startswith("DivBackward"):
        return all(divisor is None or _weight_behind(divisor) is not None for divisor, _ in node.next_functions[1:])
    if name.startswith(PRODUCTS):
        return operands == 1
    return bool(MOVES.fullmatch(name)) or name.startswith(("Sum", "Nansum", "Mean"))


def _pairs_rows(name: str, result: list[int], operands: list[list[int]], curved: bool) -> bool:
    """A product of two tables of rows, or one row that is spread over all."""
    if name.startswith(("Mm", "Cdist", "EuclideanDist")) or (name.startswith("Bmm") and result[0] == 1):
        return len(operands) == 2
    spreads = name.startswith(("Expand", "Add", "Sub", "Mul", "Div")) and bool(result) and result[0] > 1
    return curved and spreads and any(len(shape) == len(result) and shape[0] == 1 for shape in operands)


def pools_rows(loss: Any) -> bool:
    """Whether rows meet before the last operator that is not linear. The search ends at the model's weights."""
    waiting = [(loss.grad_fn, 0, False)]
    seen: set[tuple[Any, bool]] = set()
    while waiting and len(seen) < MOST_NODES:
        node, output, curved = waiting.pop(0)
        if node is None or (node, curved) in seen or (result := compat.result_shape(node, output)) is None:
            continue
        seen.add((node, curved))
        edges = [(earlier, at, _weight_behind(earlier)) for earlier, at in node.next_functions if earlier]
        if any(weight is not None and weight.numel() != 1 for _, _, weight in edges):
            continue
        inputs = [(earlier, at) for earlier, at, weight in edges if weight is None]
        name, operands = node.name(), [compat.result_shape(*edge) or [] for edge in inputs]
        over_all = math.prod(result) == 1 and any(math.prod(shape) > 1 for shape in operands)
        over_rows = not MOVES.fullmatch(name) and (over_all or compat.acts_along_first_axis(node))
        if (over_rows and (curved or not TOTALS.fullmatch(name))) or _pairs_rows(name, result, operands, curved):
            return True
        waiting += [(*edge, curved or not _is_linear(node, len(inputs))) for edge in inputs]
    return False
