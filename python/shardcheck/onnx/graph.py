"""Reads an ONNX file's graph, and adds to it. The program may have no `onnx` package, and little is needed.

Protocol buffers merge what is appended to a message, so a model is changed by adding bytes at its end.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

# Field numbers of onnx.proto.
MODEL_GRAPH = 7
NODE, INITIALIZER, INPUT, OUTPUT = 1, 5, 11, 12
NODE_INPUT, NODE_OUTPUT, OPERATOR, ATTRIBUTE = 1, 2, 4, 5
DIMS, TYPE, TENSOR_NAME, RAW = 1, 2, 8, 9
NAME = 1
SUBGRAPH = 6
FLOATS = {1: "fp32", 10: "fp16", 11: "fp64", 16: "bf16"}
NUMPY_TYPES = {1: np.float32, 10: np.float16, 11: np.float64}

ONLY_SHAPES = ("Shape", "Size")
QUANTISED = ("Quantize", "QLinear", "Integer", "NBits", "Bnb4", "QGemm", "QAttention")


def _number(data: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        byte = data[at]
        value, shift, at = value | (byte & 0x7F) << shift, shift + 7, at + 1
        if byte < 0x80:
            return value, at


def _fields(data: memoryview, wanted: int) -> Iterator[Any]:
    """Each is a number, or a view of its bytes."""
    at = 0
    while at < len(data):
        key, at = _number(data, at)
        value: Any = None
        if key & 7 == 0:
            value, at = _number(data, at)
        elif key & 7 == 2:
            size, at = _number(data, at)
            value, at = data[at : at + size], at + size
        elif key & 7 in (1, 5):
            at += 8 if key & 7 == 1 else 4
        else:
            raise ValueError("it is no ONNX file")
        if key >> 3 == wanted:
            yield value


def _texts(data: memoryview, wanted: int) -> list[str]:
    return [str(value, "utf-8") for value in _fields(data, wanted)]


def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _encoded(number >> 7)


def _field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return _encoded(number << 3) + _encoded(value)
    content = value.encode() if isinstance(value, str) else value
    return _encoded(number << 3 | 2) + _encoded(len(content)) + content


def _sizes(tensor: memoryview) -> list[int]:
    sizes = []
    for value in _fields(tensor, DIMS):
        at = 0
        while not isinstance(value, int) and at < len(value):  # packed
            size, at = _number(value, at)
            sizes.append(size)
        sizes += [value] if isinstance(value, int) else []
    return sizes


@dataclass
class Graph:
    model: bytearray
    computed: dict[str, str] = field(default_factory=dict)  # what depends on the inputs' values, with its operator
    types: set[str] = field(default_factory=set)  # of the weights
    quantised: str | None = None  # an operator that shows it
    lookup: tuple[memoryview, int, int] | None = None  # the first embedding's output name, its width and type
    additions: bytes = b""

    @classmethod
    def read(cls, model: bytearray) -> "Graph":
        self = cls(model)
        for graph in _fields(memoryview(model), MODEL_GRAPH):
            self._scan(graph, outermost=True)
        return self

    def _scan(self, graph: memoryview, outermost: bool) -> None:
        weights = {
            _texts(tensor, TENSOR_NAME)[0]: (_sizes(tensor), next(_fields(tensor, TYPE), 0))
            for tensor in _fields(graph, INITIALIZER)
        }
        self.types |= {FLOATS[kind] for sizes, kind in weights.values() if kind in FLOATS and len(sizes) > 1}
        live = {_texts(value, NAME)[0] for value in _fields(graph, INPUT)} - weights.keys()
        for node in _fields(graph, NODE):
            operator, inputs = "".join(_texts(node, OPERATOR)), _texts(node, NODE_INPUT)
            if any(word in operator for word in (*QUANTISED, "quantize")):
                self.quantised = self.quantised or operator
            for attribute in _fields(node, ATTRIBUTE):
                for inner in _fields(attribute, SUBGRAPH):
                    self._scan(inner, outermost=False)
            if not outermost or operator in ONLY_SHAPES or live.isdisjoint(inputs):
                continue
            outputs = [name for name in _texts(node, NODE_OUTPUT) if name]
            live.update(outputs)
            self.computed.update(dict.fromkeys(outputs, operator))
            sizes, kind = weights.get(inputs[0], ([], 0))
            if operator == "Gather" and len(sizes) == 2 and kind in NUMPY_TYPES and not self.lookup:
                self.lookup = next(_fields(node, NODE_OUTPUT)), sizes[1], kind

    def expose(self, names: list[str]) -> None:
        self.additions += b"".join(_field(OUTPUT, _field(NAME, name)) for name in names)

    def scale_lookup(self, factors: np.ndarray) -> None:
        """Multiply the embedding's output. Its node gets another name of the same length, so that no size changes."""
        assert self.lookup
        stored, width, kind = self.lookup
        name = str(stored, "utf-8")
        stored[:] = b"\x01" * len(stored)
        values = factors.astype(NUMPY_TYPES[kind]).tobytes()
        tensor = _field(DIMS, width) + _field(TYPE, kind) + _field(TENSOR_NAME, "shardcheck.twin") + _field(RAW, values)
        inputs = _field(NODE_INPUT, bytes(stored)) + _field(NODE_INPUT, "shardcheck.twin")
        self.additions += _field(INITIALIZER, tensor)
        self.additions += _field(NODE, inputs + _field(NODE_OUTPUT, name) + _field(OPERATOR, "Mul"))

    def changed(self) -> bytes:
        return b"".join((self.model, _field(MODEL_GRAPH, self.additions)))
