"""Stands in for CUDA graphs on a CPU, below PyTorch's own `torch.cuda.graph` and `make_graphed_callables`.

As on a GPU, a capture changes no memory and refuses to give a value to the host, and a replay runs the same operators
on the same memory, with no Python of the program's. It has no memory pool and no real streams.

`python cuda_graphs.py PROGRAM ARGUMENTS...` runs a program on it.
"""

import contextlib
import runpy
import sys

import torch
import torch._dynamo  # it lists the functions that are replaced below
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

HOST_READS = {"item", "tolist", "numpy", "cpu", "data_ptr", "equal", "__bool__", "__int__", "__float__", "__index__"}
capturing = []


class NoReads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in HOST_READS:
            raise RuntimeError(f"{function.__name__}: operation not permitted when stream is capturing")
        return function(*args, **(kwargs or {}))


def memory(tensor):
    return torch.empty(0, dtype=tensor.dtype).set_(
        tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.before, self.made = [], {}, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            given = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
            for storage in (one.untyped_storage() for one in given):
                if storage.data_ptr() not in self.before:
                    self.before[storage.data_ptr()] = storage, storage.clone()
            result = operator(*args, **kwargs)
            old = {one.untyped_storage().data_ptr() for one in given}
            outputs = [
                memory(one) if isinstance(one, torch.Tensor) and one.untyped_storage().data_ptr() not in old else None
                for one in tree_leaves(result)
            ]
            self.made += [one for one in outputs if one is not None]
            if operator.namespace != "profiler" and torch.Tag.inplace_view not in operator.tags:
                self.calls.append((operator, tree_map_only(torch.Tensor, memory, (args, kwargs)), outputs))
        return result


def capture_begin(graph, **_):
    graph.operators, graph.modes = Operators(), contextlib.ExitStack()
    graph.modes.enter_context(NoReads())
    graph.modes.enter_context(graph.operators)
    capturing.append(graph)


def capture_end(graph):
    capturing.pop().modes.close()
    for storage, values in graph.operators.before.values():
        torch.empty(0, dtype=torch.uint8).set_(storage).copy_(torch.empty(0, dtype=torch.uint8).set_(values))
    for tensor in graph.operators.made:
        tensor.untyped_storage().fill_(0xFF)  # NaN in every floating type


def replay(graph):
    with torch.no_grad(), torch.autocast("cpu", enabled=False), _disable_current_modes():
        for operator, (args, kwargs), outputs in graph.operators.calls:
            for output, values in zip(outputs, tree_leaves(operator(*args, **kwargs)), strict=True):
                if output is not None:
                    output.copy_(values)


class Stream:
    def wait_stream(self, other):
        pass


class OnStream:
    def __init__(self, stream):
        self.stream = stream

    def __enter__(self):
        streams.append(self.stream)

    def __exit__(self, *_):
        streams.pop()


def nothing(*_, **__):
    return None


streams = [Stream()]
base = torch.cuda.CUDAGraph.__base__
base.__new__ = lambda kind, *_: object.__new__(kind)
base.__init__, base.capture_begin, base.capture_end, base.replay = nothing, capture_begin, capture_end, replay
vars(torch.cuda).update(
    Stream=Stream,
    stream=OnStream,
    current_stream=lambda *_: streams[-1],
    default_stream=lambda *_: streams[0],
    is_current_stream_capturing=lambda: bool(capturing),
    is_initialized=lambda: True,
    current_device=lambda: 0,
    default_generators=(torch.Generator(),),
    manual_seed_all=nothing,
    get_device_name=lambda *_: "a stand-in",
    get_rng_state=lambda *_: torch.zeros(16, dtype=torch.uint8),
    synchronize=nothing,
    empty_cache=nothing,
)
torch.cuda.graphs.graph_pool_handle = torch._C._host_emptyCache = nothing
sys.modules["torch.optim.adam"]._get_capturable_supported_devices = lambda **_: ["cpu"]

if __name__ == "__main__":
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")
