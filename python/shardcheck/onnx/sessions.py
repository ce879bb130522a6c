"""Records the calls of ONNX Runtime's sessions.

Asking a session for a value keeps its optimizer from fusing the nodes around it. So the outputs come from the program's
own session, and the values between them from a second one.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from ..recorder.arrays import ArrayRecord, is_array
from ..recorder.tokens import (
    DETAILED_ROUNDS,
    DETAILED_TOKENS,
    RECORDED_ROUNDS,
    Arguments,
    Sequences,
    first_scored,
    role_of,
)
from .graph import Graph

FINE_TO_COARSE = ("fp64", "fp32", "fp16", "bf16")
WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
Arrays = dict[str, Any]


@dataclass
class Model:
    id: int
    types: set[str] = field(default_factory=set)
    second: Any = None  # the session that shows its values
    moved: bool = False  # that one is a twin
    values: dict[str, str] = field(default_factory=dict)  # its floating ones, with their operators
    modules: dict[str, int] = field(default_factory=dict)


def _marks(arrays: Arrays, lines: int) -> list[Any] | None:
    """A cache's last array, by line."""
    found = [array for array in arrays.values() if array.ndim > 2 and len(array) == lines and array.size]
    return [hash(line.tobytes()) for line in found[-1]] if found else None


def _arguments(feeds: Arrays) -> Arguments | None:
    data = [array for name, array in feeds.items() if not role_of(name)]
    if len(data) != 1 or data[0].dtype.kind != "i" or data[0].ndim != 2 or not data[0].size:
        return None
    ids, caches = data[0], {name: array for name, array in feeds.items() if role_of(name) == "cache"}
    given = Arguments(ids.tolist(), marks=_marks(caches, len(ids)))
    unused = any(name.startswith("use_cache") and not array.all() for name, array in feeds.items())
    given.cached = 0 if given.marks is None or unused else None
    for name, array in feeds.items():
        if role_of(name) == "positions" and array.size in (ids.size, ids.shape[1]):
            given.positions = np.broadcast_to(array.reshape(-1, ids.shape[1]), ids.shape).tolist()
        elif role_of(name) == "mask" and array.ndim == 2 and len(array) == len(ids):
            given.padding = (array != 0).tolist()
            if given.cached is None and any(array.shape[1] - ids.shape[1] in c.shape[1:] for c in caches.values()):
                given.cached = array.shape[1] - ids.shape[1]
    return given


def _scores(given: Arguments, outputs: Arrays) -> Any:
    """The output that could be logits: a graph does not say which is, and one that is as wide as an embedding's
    output is none."""
    lines, largest = len(given.ids), max(map(max, given.ids))
    fitting = {
        name: array
        for name, array in outputs.items()
        if array.dtype.kind == "f" and array.ndim in (2, 3) and len(array) == lines and array.shape[-1] > largest
    }
    name = max(fitting, key=lambda name: fitting[name].shape[-1], default=None)
    return None if name is None else fitting[name].reshape(lines, -1, fitting[name].shape[-1])


class Sessions:
    def __init__(self, runtime: ModuleType, record: ArrayRecord) -> None:
        self._runtime, self.record = runtime, record
        self._sequences = Sequences()
        self._passes = self._modules = self._calls = self._detailed_until = 0

    def _module(self, name: str, kind: str, parent: int) -> int:
        self._modules += 1
        self.record.event("module", {"id": self._modules - 1, "name": name, "class": kind, "parent": parent})
        return self._modules - 1

    def meet(self, session: Any, source: Any) -> Model:
        """`source` is the path or the bytes that the session was made from."""
        if not self._modules:
            version, device = self._runtime.__version__, "cuda" if "CUDA" in session.get_providers()[0] else "cpu"
            self.record.event("program", {"framework": "onnxruntime", "version": version, "device": device})
            self.record.event("engine", {"opaque": True})
        model = Model(self._module("", "InferenceSession", -1))
        try:
            self._open_second(model, session, source)
        except Exception as error:  # the runtime's errors have no common class
            reason = " ".join(str(error).split())[:200]
            self.record.note(f"only the outputs of an ONNX model were recorded, and no values before them: {reason}")
        return model

    def _open_second(self, model: Model, session: Any, source: Any) -> None:
        options = self._runtime.SessionOptions()
        options.intra_op_num_threads = session.get_session_options().intra_op_num_threads
        options.log_severity_level = 3
        if not isinstance(source, bytes):
            options.add_session_config_entry(WEIGHTS_FOLDER, os.path.dirname(source))
        graph = Graph.read(bytearray(source if isinstance(source, bytes) else Path(source).read_bytes()))
        model.types = graph.types
        if graph.quantised:
            self.record.event("engine", {"quantised": graph.quantised})
        outputs = {output.name for output in session.get_outputs()}
        graph.expose([name for name in graph.computed if name not in outputs])
        if self.record.plan.twin and graph.lookup:
            compute = self._compute(model, [value.type for value in session.get_inputs()])
            graph.scale_lookup(self.record.nudged(np.ones(graph.lookup[1]), compute))
        model.second = self._runtime.InferenceSession(graph.changed(), options, session.get_providers())
        model.moved = bool(self.record.plan.twin and graph.lookup)
        floating = [
            value.name for value in model.second.get_outputs() if "float" in value.type or "double" in value.type
        ]
        names = {name for name in floating if name not in outputs}
        model.values = {name: operator for name, operator in graph.computed.items() if name in names}

    @staticmethod
    def _compute(model: Model, input_types: list[str]) -> str:
        """The narrowest type of the weights and the inputs, among which is a cache."""
        types = model.types | {"fp16" for name in input_types if name == "tensor(float16)"}
        return max(types, key=FINE_TO_COARSE.index, default="fp32")

    def ran(self, session: Any, model: Model, feeds: Arrays, outputs: Arrays) -> None:
        """Record a call. A steered run may change the logits in `outputs`."""
        record, number = self.record, self._passes
        if number == RECORDED_ROUNDS:
            return
        self._passes += 1
        inputs = session.get_inputs()
        compute = self._compute(model, [value.type for value in inputs])
        record.event("pass", {"pass": number, "training": False, "compute": compute})
        order = [value.name for value in inputs]
        feeds = dict(sorted(feeds.items(), key=lambda item: order.index(item[0]) if item[0] in order else len(order)))
        arrays = {name: array for name, array in feeds.items() if is_array(array)}
        for name, array in arrays.items():
            if array.ndim and role_of(name) != "cache":
                record.array("input", {"pass": number, "slot": name}, array)
        own = outputs = {name: array for name, array in outputs.items() if is_array(array)}
        given = _arguments(arrays)
        scores = _scores(given, outputs) if given else None
        if number < DETAILED_ROUNDS and given:
            self._detailed_until = self._sequences.count + len(given.ids) * len(given.ids[0]) + DETAILED_TOKENS
        detailed = number < DETAILED_ROUNDS or (scores is not None and self._sequences.count < self._detailed_until)
        wanted = list(model.values) if detailed else []
        if record.plan.twin:
            moved = self._moved(model, feeds, compute)
            wanted += outputs
            found = dict(zip(wanted, (model.second or session).run(wanted, moved), strict=True))
            outputs = {name: found.pop(name) for name in outputs}
        else:
            found = dict(zip(wanted, model.second.run(wanted, feeds), strict=True)) if wanted else {}
        self._record_values(model, number, found, given if scores is not None else None)
        for name, array in outputs.items():
            if scores is None or array.ndim < 4:  # the others are the cache
                record.array("output", {"pass": number, "module": model.id, "slot": name}, array)
        if given and scores is not None:
            self._record_tokens(number, given, _scores(given, outputs))
            self._sequences.remember(_marks({k: v for k, v in own.items() if v.ndim > 3}, len(given.ids)) or ())
            if record.plan.follow and scores.flags.writeable:
                record.follow(scores, self._sequences.ends())

    def _moved(self, model: Model, feeds: Arrays, compute: str) -> Arrays:
        """A twin's inputs. A cache is moved too, since it comes from the program's own session."""
        floating = [name for name, array in feeds.items() if is_array(array) and array.dtype.kind == "f"]
        moved = [name for name in floating if role_of(name) in (None, "cache")]
        if not model.moved and all(role_of(name) for name in moved):
            self.record.event("engine", {"unmoved": True})
        return feeds | {name: self.record.nudged(feeds[name], compute) for name in moved}

    def _record_values(self, model: Model, number: int, values: Arrays, given: Arguments | None) -> None:
        for name, array in values.items():
            if not is_array(array) or array.ndim < 2 or not array.size or (given and array.ndim > 3):
                continue
            if name not in model.modules:
                model.modules[name] = self._module(name, model.values[name], model.id)
            self._calls += 1
            fields = {"pass": number, "module": model.modules[name], "call": self._calls, "role": "out"}
            self.record.array("forward", fields, array)

    def _record_tokens(self, number: int, given: Arguments, scores: Any) -> None:
        first = first_scored(len(given.ids[0]), scores.shape[1], keeps_last=False)
        if first is not None and (places := self._sequences.add(given)) is not None:
            self.record.array("tokens", {"pass": number, "slot": "places"}, np.array(places, np.int64))
            self.record.array("tokens", {"pass": number, "slot": "scores", "first": first}, scores)
