"""Every private name of PyTorch that the capture uses, and what differs between its releases."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from operator import attrgetter, methodcaller
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn, overrides
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import _disable_current_modes

Function = Callable[..., Any]

# Modules.

BATCH_NORM = torch.nn.modules.batchnorm._BatchNorm
CONVOLUTION, DROPOUT = nn.modules.conv._ConvNd, nn.modules.dropout._DropoutNd
NORM_WITH_STATISTICS = nn.modules.batchnorm._NormBase
WRAPPED_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    # Through `vars`, since a module may be half built and wrappers forward unknown attributes.
    return ((name, child) for name, child in vars(module).get("_modules", {}).items() if child is not None)


def own_parameters(module: nn.Module) -> Any:
    return vars(module).get("_parameters", {})


def own_buffers(module: nn.Module) -> Any:
    return vars(module).get("_buffers", {})


def scaler_count(scaler: Any) -> int:
    """A GradScaler's steps since its scale last changed."""
    return int(scaler.state_dict().get("_growth_tracker", 0))


def unsaved_buffers(module: nn.Module) -> Any:
    return vars(module).get("_non_persistent_buffers_set", ())


# Tensors.

multiply_all = torch._foreach_mul_
shard_of = attrgetter("_local_tensor")  # of a DTensor, without the step in the graph that `to_local` adds
base_of = attrgetter("_base")  # of a view
writes_to = attrgetter("_version")  # a count of those in place
sparse_values = Tensor._values
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor  # by `vmap`, `grad` or their kin
without_subclass_code = torch._C.DisableTorchFunctionSubclass  # a context; results in it are plain tensors
STRIDED_SHARD = "_StridedShard"  # the name of a placement's class
_REAL = {torch.complex32: torch.float16, torch.complex64: torch.float32, torch.complex128: torch.float64}


def real_type(dtype: torch.dtype) -> torch.dtype:
    """PyTorch 2.2's own `to_real` drops a reference to its result, and so ends in a crash."""
    return _REAL.get(dtype, dtype)


def norms(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """With a few launches for all of them, in the releases that take a type there."""
    with torch.no_grad():
        if "dtype" in str(torch.ops.aten._foreach_norm.Scalar._schema):
            return list(torch._foreach_norm(tensors, 2, dtype))
        return [torch.linalg.vector_norm(tensor, dtype=dtype) for tensor in tensors]


def is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "_local_tensor") and hasattr(tensor, "placements")


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def bytes_held(tensor: Tensor) -> int:
    """Autograd stands in for a gradient of zeros with a tensor that has no memory."""
    return 0 if tensor._is_zerotensor() else tensor.untyped_storage().nbytes()


def cuda_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


# Autograd and optimizers.

GRAD_SCALER = "torch.amp.GradScaler" if hasattr(torch.amp, "GradScaler") else "torch.cuda.amp.GradScaler"
OPTIMIZER_SET_UP = "_patch_step_function"  # it runs for a new optimizer and for a copied one
sequence_number = methodcaller("_sequence_nr")  # of a node of the graph
next_sequence_number = torch._C._autograd._get_sequence_nr  # this thread's later nodes have this one or a higher
summed_shape = attrgetter("_saved_self_sym_sizes")  # of the tensor that a `SumBackward0` added up


def constant_factor(node: Any) -> Tensor | None:
    """Of a product in which only one factor needs a gradient: the other."""
    name = {"DotBackward0": "_saved_tensor", "MulBackward0": "_saved_other"}.get(node.name())
    first, second = (earlier for earlier, _ in node.next_functions) if name else (None, None)
    return getattr(node, name if first else "_saved_self") if name and not (first and second) else None


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def in_function_forward() -> bool:
    """An `autograd.Function` runs its forward with both kinds of gradient off; `no_grad` leaves one on."""
    return not torch._C._is_fwd_grad_enabled()


def result_shape(node: Any, output: int) -> list[int] | None:
    """Of the operator that made this node. PyTorch 2.2 does not say."""
    results = getattr(node, "_input_metadata", ())
    return list(results[output].shape) if output < len(results) and not results[output].is_nested_tensor else None


def acts_along_first_axis(node: Any, operand_axes: int) -> bool:
    """A node may give an axis that was counted from the end as an unsigned number."""
    axes = getattr(node, "_saved_dim", None)
    return not {0, -operand_axes, 2**64 - operand_axes}.isdisjoint(axes if isinstance(axes, tuple) else (axes,))


def normalises_by_batch(node: Any) -> bool:
    """For a batch norm's node: it does not use running statistics."""
    return bool(getattr(node, "_saved_training", False))


def may_take_scalar(node: Any) -> bool:
    """Whether one of the node's inputs has a single element. PyTorch 2.2 does not say."""
    edges = [(getattr(earlier, "_input_metadata", None), at) for earlier, at in node.next_functions if earlier]
    return len(edges) > 1 and any(inputs is None or math.prod(inputs[at].shape) == 1 for inputs, at in edges)


class _Engine(torch._C._ImperativeEngine):  # type: ignore[misc,name-defined]
    """Another handle on autograd's one engine. Unlike the built-in one's, its methods can be wrapped."""


def open_engine() -> type:
    torch.autograd.Variable._execution_engine = _Engine()
    return _Engine


def function_class(node: Any) -> type | None:
    """The `autograd.Function` that made a node of the graph, if one did."""
    return getattr(type(node), "_forward_cls", None)


def has_backward_hooks(module: nn.Module) -> bool:
    """The module's own, or on its weights' gradients."""
    weights = (weight for weight in own_parameters(module).values() if weight is not None)
    hooked = (getattr(w, name, None) for w in weights for name in ("_backward_hooks", "_post_accumulate_grad_hooks"))
    return bool(vars(module).get("_backward_hooks") or vars(module).get("_backward_pre_hooks") or any(hooked))


def running_sequence_number() -> int:
    node = torch._C._current_autograd_node()
    return 0 if node is None else int(sequence_number(node))


ENGINE_GRAPH_MAKER = "_make_graphed_callables"  # Transformer Engine's; callers import the public one by name

# Data loaders.

LOADER_ITERATOR = "torch.utils.data.dataloader._BaseDataLoaderIter"
NEXT_INDICES, REWIND = "_next_index", "_reset"
source_of_batches = attrgetter("_dataset", "_index_sampler")  # of such an iterator
batches_given = attrgetter("_num_yielded")


# Precision.


FP8_PRODUCT = "_scaled_mm"
RUN_ENGINE = "_engine_run_backward"  # since PyTorch 2.3


def autocast_type(device: str) -> torch.dtype | None:
    if hasattr(torch, "get_autocast_dtype"):
        enabled = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        return torch.get_autocast_dtype(device) if enabled else None
    if device == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


def is_enabled_autocast(thing: Any) -> bool:
    return isinstance(thing, torch.autocast) and thing._enabled


def tf32_products() -> bool:
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)  # the old switch raises once the new one has been set
    return bool(matmul.allow_tf32 if precision is None else precision == "tf32")


def tf32_convolutions() -> bool:
    convolution = getattr(torch.backends.cudnn, "conv", None)
    return bool(convolution.fp32_precision == "tf32" if convolution else torch.backends.cudnn.allow_tf32)


def switch_tf32_off() -> None:
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    for kind in ("conv", "rnn") if hasattr(torch.backends.cudnn, "conv") else ():  # else they follow a wider switch
        getattr(torch.backends.cudnn, kind).fp32_precision = "ieee"


# Modes, tracing and compiling.

without_function_modes = torch._C.DisableTorchFunction  # a context
function_modes = overrides._get_current_function_mode_stack
hide_from_compiler = torch._disable_dynamo
is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_compiling", lambda: False)
_NOTHING = contextlib.nullcontext()


def awaited(pending: Any) -> Any:
    """A collective's result. As in the program's own wait, its arrival must not count as a change of the tensor."""
    with getattr(torch._C, "_AutoDispatchBelowADInplaceOrView", contextlib.nullcontext)():  # not in PyTorch 2.2
        return pending.wait()


def quiet() -> contextlib.AbstractContextManager[Any]:
    """Hide our own operations from dispatch modes, which selective checkpointing uses to count the program's."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else _NOTHING


def push_lowest_function_mode(lowest: overrides.TorchFunctionMode) -> None:
    others = [overrides._pop_mode() for _ in function_modes()]
    for mode in (lowest, *reversed(others)):
        overrides._push_mode(mode)


def list_device_constructors() -> None:
    """`with torch.device(...)` lists the functions that it acts on at its first use, and must not find our wrappers."""
    _device_constructors()


def tensors_are_fake() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_traced_or_transformed() -> bool:
    return torch._C._get_tracing_state() is not None or torch._C._functorch.peek_interpreter_stack() is not None


def is_compiled_wrapper(module: nn.Module) -> bool:
    return type(module).__name__ == "OptimizedModule"


def runs_compiled(module: nn.Module) -> bool:
    in_place = getattr(module, "_compiled_call_impl", None) is not None
    return in_place or is_compiled_wrapper(module) or hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def force_eager() -> Any:
    """A context in which nothing is compiled."""
    if hasattr(torch.compiler, "set_stance"):
        return torch.compiler.set_stance("force_eager")
    import torch._dynamo as dynamo

    return dynamo.config.patch(disable=True)


SCRIPT_COMPILER = "torch.jit._recursive"


def script_unwrapped(original: Function, function: Function, *args: Any) -> Any:
    """PyTorch 2.2 would read the original's source, and look its names up in our wrapper's module."""
    while "shardcheck_hook" in getattr(function, "__dict__", ()):
        function = vars(function)["__original_fn"]
    return original(function, *args)


def keep_scriptable(wrapper: Function, original: Function) -> None:
    """TorchScript must go on seeing the function that it knows."""
    vars(wrapper).update(__prepare_scriptable__=lambda: original)
    vars(wrapper).update(__script_if_tracing_wrapper=True, __original_fn=original)  # for PyTorch 2.2
    if builtin := torch.jit._builtins._find_builtin(original):
        torch.jit._builtins._register_builtin(wrapper, builtin)
    if dispatch := torch._jit_internal.boolean_dispatched.get(original) if hasattr(original, "__code__") else None:
        torch._jit_internal.boolean_dispatched[wrapper] = dispatch


# Ranks.

PENDING_WORK = getattr(dist, "Work", None)
FUNCTIONAL_COLLECTIVES = "torch.distributed._functional_collectives"


def process_group(group: Any) -> Any:
    """From what a collective takes for one: nothing, a group or its name, a mesh, or a mesh and an axis."""
    if isinstance(group, str):
        return dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    if isinstance(group, tuple):
        return group[0].get_group(group[1])
    return dist.group.WORLD if group is None else group.get_group() if hasattr(group, "get_group") else group


receives = 0  # from one rank, as a ring of ranks makes them; NCCL's own count leaves those out


def count_collectives() -> int:
    """How many this rank has started, whoever started them."""
    total = receives
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map) if dist.is_available() else []
    for group in groups:
        with contextlib.suppress(RuntimeError, AttributeError):  # not every backend counts
            total += group._get_sequence_number_for_group()
    return total


def has_communication_hook(wrapper: nn.parallel.DistributedDataParallel) -> bool:
    return bool(getattr(wrapper, "_comm_hooks", None))


# `FullyShardedDataParallel`: a unit has one flat parameter.

FLAT_NAME = "_flat_param"
flat_aliases = attrgetter("_shared_param_infos")


def flat_parameter(unit: nn.Module) -> Any:
    return getattr(vars(unit).get("_handle"), "flat_param", None)


def flat_shard(flat: Tensor) -> Tensor:
    return getattr(flat, "_local_shard", flat)  # during a call, `flat` itself is the gathered tensor


def flat_contents(flat: Any) -> Iterator[tuple[Any, torch.Size, Any, Tensor | None]]:
    """Of each parameter: its holder and name, its shape, its place in the shard, and under `use_orig_params` itself."""
    originals = flat._params or [None] * len(flat._shapes)
    return zip(flat._param_infos, flat._shapes, flat._shard_param_infos, originals, strict=True)


def reshard_flat(unit: Any) -> None:
    handle = unit._handle
    if handle.uses_sharded_strategy and not handle.is_sharded(handle.flat_param):
        sys.modules["torch.distributed.fsdp._runtime_utils"]._reshard(unit, handle, True)


# `fully_shard`: a module has groups of managed parameters.


def sharded_groups(module: nn.Module) -> list[Any]:
    state = sys.modules["torch.distributed._composable_state"]._get_module_state(module)
    groups = getattr(state, "_fsdp_param_groups", [getattr(state, "_fsdp_param_group", None)])
    return [group for group in groups if group]


def holders_of(managed: Any) -> Iterator[tuple[nn.Module, str]]:
    info = managed._module_info
    return zip([info.module, *info.shared_modules], [info.param_name, *info.shared_param_names], strict=True)
