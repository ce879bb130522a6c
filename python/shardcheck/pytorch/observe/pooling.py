"""Reads from autograd's graph where the rows of a batch meet, in the loss or the model. Nothing is computed."""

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
STATISTICS = re.compile(
    r"(Sum|Nansum|Mean|Var|Std|VarMean|StdMean|Norm|LinalgVectorNorm|A?[Mm]ax|A?[Mm]in|Median|Logsumexp|(Log)?Softmax"
    r"|\w*BatchNorm\w*)Backward"
)


def _weight_behind(node: Any) -> nn.Parameter | None:
    """If the node is a function of that alone. A lookup reads the batch too."""
    while len(node.next_functions) == 1 and not node.name().startswith(("Embedding", "Index")):
        if (node := node.next_functions[0][0]) is None:
            return None
    weight = getattr(node, "variable", None)
    return weight if isinstance(weight, nn.Parameter) else None


def _is_layers_weight(node: Any) -> bool:
    """A single number, such as a temperature, may belong to the loss."""
    weight = _weight_behind(node)
    return weight is not None and weight.numel() != 1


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
        edges = [(earlier, at) for earlier, at in node.next_functions if earlier]
        if any(_is_layers_weight(earlier) for earlier, _ in edges):
            continue
        inputs = [(earlier, at) for earlier, at in edges if _weight_behind(earlier) is None]
        name, operands = node.name(), [compat.result_shape(*edge) or [] for edge in inputs]
        over_all = math.prod(result) == 1 and any(math.prod(shape) > 1 for shape in operands)
        along = bool(operands) and compat.acts_along_first_axis(node, len(operands[0]))
        over_rows = not MOVES.fullmatch(name) and (over_all or along)
        if (over_rows and (curved or not TOTALS.fullmatch(name))) or _pairs_rows(name, result, operands, curved):
            return True
        waiting += [(*edge, curved or not _is_linear(node, len(inputs))) for edge in inputs]
    return False


def _pooled_rows(node: Any) -> int:
    """How many rows of an activation the node takes a statistic of; 0 if it takes none."""
    name = node.name()
    if not STATISTICS.match(name) or (edge := node.next_functions[0])[0] is None or _weight_behind(edge[0]) is not None:
        return 0
    operand, result = compat.result_shape(*edge), compat.result_shape(node, 0)
    if not operand or result is None:
        return 0
    if "BatchNorm" in name:
        return operand[0] if compat.normalises_by_batch(node) else 0
    return operand[0] if math.prod(result) == 1 or compat.acts_along_first_axis(node, len(operand)) else 0


def pooled_inside(roots: list[Any]) -> dict[int, int]:
    """Statistics over rows that a later layer reads. For each number of rows, autograd's counter at the first."""
    waiting = [(root.grad_fn, False) for root in roots if getattr(root, "grad_fn", None) is not None]
    seen = set(waiting)
    first: dict[int, int] = {}
    while waiting:
        node, before_layer = waiting.pop()
        if before_layer and (rows := _pooled_rows(node)) > 1:
            first[rows] = min(first.get(rows, compat.sequence_number(node)), compat.sequence_number(node))
        earlier = [one for one, _ in node.next_functions if one is not None]
        before_layer = before_layer or any(_is_layers_weight(one) for one in earlier)
        new = {(one, before_layer) for one in earlier} - seen
        seen |= new
        waiting += new
    return first
