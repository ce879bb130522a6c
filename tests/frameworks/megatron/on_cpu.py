"""Lets unchanged Megatron code run with no GPU: whatever it puts on `cuda` lands on the CPU, and gloo stands for NCCL.

python on_cpu.py PROGRAM FLAGS...
"""

import contextlib
import importlib.util
import os
import runpy
import sys
import types
import warnings

import torch
import torch._dynamo  # it must see the real torch.cuda
from torch.overrides import TorchFunctionMode


def nothing(*args, **kwargs):
    return None


def to_cpu(device):
    return "cpu" if type(device) is int or str(device).startswith("cuda") else device


class Redirect(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if "device" in kwargs:
            kwargs["device"] = to_cpu(kwargs["device"])
        kwargs.pop("pin_memory", None)
        if function is torch.Tensor.to and len(args) > 1 and not isinstance(args[1], torch.Tensor):
            args = (args[0], to_cpu(args[1]), *args[2:])
        return function(*args, **kwargs)


class Idle(contextlib.nullcontext):
    """A stream or an event."""

    def __init__(self, *args, **kwargs):
        super().__init__(self)

    def record_event(self):
        return self

    wait_stream = wait_event = record = wait = synchronize = nothing


def replace_cuda():
    cuda = torch.cuda
    for name in ("set_device", "synchronize", "empty_cache", "manual_seed_all", "reset_peak_memory_stats"):
        setattr(cuda, name, nothing)
    for name in ("allocated", "reserved"):
        setattr(cuda, f"memory_{name}", lambda *args: 0)
        setattr(cuda, f"max_memory_{name}", lambda *args: 0)
    cuda.device_memory_used = lambda *args: 0
    cuda.memory_stats = lambda *args: {}
    cuda.current_device, cuda.device_count = lambda: "cpu", lambda: 1
    cuda.is_current_stream_capturing = lambda: False
    cuda.get_device_capability = lambda *args: (9, 0)
    cuda.get_device_properties = lambda *args: types.SimpleNamespace(major=9, minor=0, total_memory=1 << 36, name="")
    cuda.Stream = cuda.Event = cuda.stream = cuda.current_stream = cuda.default_stream = Idle
    cuda.nvtx.range_push = cuda.nvtx.range_pop = nothing
    cuda.manual_seed = lambda seed: torch.default_generator.manual_seed(seed)
    cuda.get_rng_state = lambda *args: torch.get_rng_state()
    torch.Tensor.cuda = torch.Tensor.pin_memory = torch.nn.Module.cuda = lambda self, *args, **kwargs: self
    plain_type = torch.Tensor.type

    def cuda_type(tensor, *args, **kwargs):  # its optimizers go by this name
        found = plain_type(tensor, *args, **kwargs)
        return "torch.cuda." + found.rpartition(".")[2] if isinstance(found, str) else found

    torch.Tensor.type = cuda_type
    start = torch.distributed.init_process_group

    def start_gloo(*args, device_id=None, backend=None, **kwargs):
        return start("gloo", **kwargs)

    torch.distributed.init_process_group = start_gloo


def import_megatron():
    """The slow part, which a fork server does once."""
    if "megatron.core" in sys.modules:
        return
    replace_cuda()
    compile_, torch.compile = torch.compile, lambda function=None, **options: function or (lambda later: later)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that Transformer Engine and Apex are missing
        import megatron.core.models.gpt.gpt_layer_specs
        import megatron.core.optimizer
    torch.compile = compile_
    streams = megatron.core.tensor_parallel.random
    streams._set_cuda_rng_state = lambda state, *args, **kwargs: torch.set_rng_state(state)
    streams._get_cuda_rng_state = lambda *args, **kwargs: torch.get_rng_state()


def adapt_training_loop():
    from megatron.training import initialize, training

    training.set_jit_fusion_options = nothing  # its warm-up would draw from the one generator that we have
    if hasattr(initialize, "fused_kernels"):
        initialize.fused_kernels.load = nothing
    start = training.initialize_megatron
    training.initialize_megatron = lambda *args, **kwargs: start(*args, **kwargs | {"allow_no_cuda": True})


if __name__ == "preload":
    import_megatron()
elif __name__ == "__main__":
    sys.argv.pop(0)
    sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
    import_megatron()
    if importlib.util.find_spec("megatron.training"):
        adapt_training_loop()
    with Redirect():
        runpy.run_path(sys.argv[0], run_name="__main__")
