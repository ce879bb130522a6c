"""Every function that the capture replaces with a wrapper, in one table.

A row's `hook` names the handler that its wrappers call, as `handler(original, *args, **kwargs)`. Only the rows whose
handler this run has connected are applied.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import torch

from ..recorder import shield
from . import compat
from .compat import Function

# What happens where compiled code calls a wrapper.
SKIPPED = "the original runs alone, so that what is checked is what the compiler makes of it"
HIDDEN = "the handler runs, and the compiler leaves it alone"
TRACED = "the handler is compiled with the program"


class Patch(NamedTuple):
    hook: str
    owners: str  # dotted paths, separated by spaces; none if they are found at run time, and given to `attach`
    names: str
    reason: str
    compiled: str = SKIPPED
    required: bool = True  # without the target a record would be wrong, so there is none
    named: bool = False  # the handler gets the target's name first
    after: str = "torch"  # the row waits until the program has imported this


_F, _OPERATORS, _C10D = "torch.nn.functional", "torch torch.Tensor", "torch.distributed.distributed_c10d"
_CLIPS, _FSDP = "torch.nn.utils torch.nn.utils.clip_grad", "torch.distributed.fsdp"
_POLICIES = f"{_FSDP}.MixedPrecision {_FSDP}.MixedPrecisionPolicy"
_GRAPHS = "torch.cuda.CUDAGraph torch.accelerator.Graph"
_ENGINE_GRAPHS = "transformer_engine.pytorch.graph"
_SCHEDULES = "megatron.core.pipeline_parallel.schedules"
_ZERO = "deepspeed.runtime.zero"
MUON, _STAGE_2, _STAGE_3 = f"{_ZERO}.muon.original_muon", f"{_ZERO}.stage_1_and_2", f"{_ZERO}.stage3"
_SHARDED = f"{_STAGE_3}.DeepSpeedZeroOptimizer_Stage3"
_DROPOUTS = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"
_DRAWS = "rand rand_like randn randn_like normal bernoulli randint randint_like randperm multinomial"
_ATTENTIONS = "scaled_dot_product_attention multi_head_attention_forward"
_LOSSES = """cross_entropy nll_loss kl_div binary_cross_entropy binary_cross_entropy_with_logits mse_loss l1_loss
    smooth_l1_loss huber_loss poisson_nll_loss soft_margin_loss multilabel_soft_margin_loss multi_margin_loss"""
_FUNCTIONAL = compat.FUNCTIONAL_COLLECTIVES
_COLLECTIVES = """all_reduce all_reduce_coalesced all_gather all_gather_single all_gather_tensor all_gather_into_tensor
    reduce_scatter reduce_scatter_single reduce_scatter_tensor all_to_all all_to_all_single broadcast reduce gather
    scatter"""

PATCHES = (
    Patch("call", "torch.nn.Module", "__call__", "what a caller gives and gets, after all hooks"),
    Patch("compile", "torch", "compile", "compiled code hides its module calls", TRACED),
    Patch("script", compat.SCRIPT_COMPILER, "try_compile_fn", "it must not see a wrapper", TRACED, required=False),
    Patch("loss", _F, _LOSSES, "targets are batch data", named=True),
    Patch("receive", f"{_C10D} torch.distributed", "recv irecv", "what a stage sends is no batch", TRACED, after=_C10D),
    Patch(
        "collective", f"{_C10D} torch.distributed", _COLLECTIVES, "its line", required=False, named=True, after=_C10D
    ),
    Patch("collective", _FUNCTIONAL, _COLLECTIVES, "DTensor's", required=False, named=True, after=_FUNCTIONAL),
    Patch("clear", "torch.nn.Module torch.optim.Optimizer", "zero_grad", "a finding may name its line"),
    Patch("register_parameter", "torch.nn.Module", "register_parameter", "the same"),
    Patch("next_batch", compat.LOADER_ITERATOR, "__next__", "it tells how far the epoch has got"),
    Patch("next_indices", compat.LOADER_ITERATOR, compat.NEXT_INDICES, "the order of samples", required=False),
    Patch("rewind", compat.LOADER_ITERATOR, compat.REWIND, "persistent workers begin an epoch", required=False),
    Patch("backward", "torch.autograd", "backward", "the loss is recorded and scaled", HIDDEN),
    Patch("grad", "torch.autograd", "grad", "a program may train with it", HIDDEN),
    Patch("run_backward", "", "run_backward", "schedules call autograd's engine directly", HIDDEN),
    Patch("free_output", _SCHEDULES, "deallocate_output_tensor", "it frees the loss", after=_SCHEDULES),
    Patch("new_scaler", compat.GRAD_SCALER, "__init__", "the program's own loss scale", TRACED),
    Patch("scaler_step", compat.GRAD_SCALER, "step", "it skips a step that overflowed", HIDDEN),
    Patch("prepare_grads", "", "prepare_grads", "Megatron finds an overflow here, in newer releases", required=False),
    Patch("zero_grad", "torch.nn.Module", "zero_grad", "the last sight of gradients that were applied by hand", HIDDEN),
    Patch("clip", _CLIPS, "clip_grad_norm_", "the threshold is a setting", HIDDEN),
    Patch("clip", "torch.nn.utils", "clip_grads_with_norm_", "the same, since PyTorch 2.6", HIDDEN, required=False),
    Patch("clip", f"{_FSDP}.FullyShardedDataParallel", "clip_grad_norm_", "the same", HIDDEN, after=_FSDP),
    Patch("clip_values", _CLIPS, "clip_grad_value_", "the bound is a setting", HIDDEN),
    Patch("new_optimizer", "torch.optim.Optimizer", compat.OPTIMIZER_SET_UP, "it leads to each optimizer", TRACED),
    Patch("new_group", "torch.optim.Optimizer", "add_param_group", "a program may build its model again", TRACED),
    Patch("new_schedule", "torch.optim.lr_scheduler.LRScheduler", "__init__", "a resumed run must restore it", TRACED),
    Patch("step", "", "step", "gradients are recorded and replaced here", HIDDEN),
    Patch("muon", f"{MUON} {_STAGE_2}", "muon_update", "or here, by DeepSpeed", HIDDEN, required=False, after=MUON),
    Patch("muon_shards", _SHARDED, "_apply_muon_to_accumulated_grads", "the same", required=False, after=_STAGE_3),
    Patch("dropout", _F, f"{_DROPOUTS} {_ATTENTIONS}", "they draw random numbers", named=True),
    Patch("dropout", "torch", "dropout dropout_ native_dropout", "the same", named=True),
    Patch("no_dropout", _F, f"{_DROPOUTS} {_ATTENTIONS}", "a rerun switches them off", TRACED, named=True),
    Patch("no_dropout", "torch", "dropout dropout_ native_dropout", "the same", TRACED, named=True),
    Patch("draw", "torch", _DRAWS, "a rerun replays them, or makes them constant", named=True),
    Patch(
        "draw", "torch.Tensor", "normal_ uniform_ exponential_ bernoulli bernoulli_ multinomial", "the same", named=True
    ),
    Patch("convert", "torch", "from_numpy tensor as_tensor", "NumPy's and Python's draws are replayed here"),
    Patch("share", "numpy.random", "beta", "mixup weighs its loss by this", after="numpy.random"),
    Patch("share", "torch.distributions.Beta", "sample", "the same"),
    Patch("set_generator", "torch torch.cuda", "set_rng_state manual_seed", "moving a generator is no draw"),
    Patch("randint", "torch", "randint", "drawing a seed or the next batch is no noise", TRACED),
    Patch("token_sum", _OPERATORS, "sum mean", "a balance loss sums each expert's scores over the batch"),
    Patch("product", _OPERATORS, "mul dot inner matmul", "and multiplies the sums by the experts' loads"),
    Patch("product", "torch.Tensor", "__mul__ __matmul__", "the same"),
    Patch(
        "choice", _OPERATORS, "topk max argmax sort argsort", "a router's near ties follow the reference", named=True
    ),
    Patch("function_backward", "torch.autograd.function.BackwardCFunction", "apply", "it may inject a loss"),
    Patch("kink", _OPERATORS, "relu relu_", "a twin moves inputs across zero; F.relu calls these", named=True),
    Patch("kink", _F, "relu_ leaky_relu leaky_relu_", "the same", named=True),
    Patch("fp8_product", "torch", compat.FP8_PRODUCT, "the pass computes in fp8", required=False),
    Patch("wide_product", "torch", compat.FP8_PRODUCT, "a lifted run has no fp8 operands", TRACED, required=False),
    Patch("autocast", "torch.autocast", "__init__", "a lifted run has none", TRACED),
    Patch("type_setting", "torch", "set_default_dtype", "a lifted run's tensors are made in fp32", TRACED),
    Patch("type_setting", _POLICIES, "__init__", "FSDP asserts that it gets them", TRACED, required=False, after=_FSDP),
    Patch("engine", "torch.autograd", compat.RUN_ENGINE, "backward is lifted too", TRACED, required=False),
    Patch("graph_begin", _GRAPHS, "capture_begin", "nothing may be read from here on", TRACED, required=False),
    Patch("graph_end", _GRAPHS, "capture_end", "until here", TRACED, required=False),
    Patch("graph_replay", _GRAPHS, "replay", "it may be a whole step", required=False),
    Patch("graphed", "torch.cuda torch.cuda.graphs", "make_graphed_callables", "its warm-up is no training"),
    Patch("graphed", _ENGINE_GRAPHS, compat.ENGINE_GRAPH_MAKER, "the same", required=False, after=_ENGINE_GRAPHS),
    Patch("os_exit", "os", "_exit", "forked ranks leave through it, and run no atexit handler", TRACED),
    Patch("sys_exit", "sys", "exit", "an atexit handler cannot see the status", TRACED),
    Patch("process_start", "multiprocessing.process.BaseProcess", "start", "a launcher's passes are no rank's", TRACED),
)

compiled_depth = 0  # how many compiled functions are running
has_compiled = False
met_unknown_capture = False  # of a CUDA graph whose replays cannot be seen
unwatched: Container[int] = frozenset()  # by identity, the modules whose calls the running pass lets by
_in_graph: dict[str, Function] | None = None  # the handlers while one is captured
_aside = 0
_handlers: dict[str, Function] = {"script": compat.script_unwrapped}
_applied: set[Patch] = set()
_wrappers: dict[Function, Function] = {}  # by original, so that a function's two names still lead to one object
_unknown_to_compiler: list[Function] = []
_plain_call = torch.nn.Module.__call__
_hidden = compat.hide_from_compiler(lambda handler, /, *args, **kwargs: handler(*args, **kwargs))


class MissingTarget(Exception):
    """The framework has renamed or removed something that the capture cannot do without."""


def connect(**handlers: Function) -> None:
    """Give hooks their handlers, in place of any earlier ones."""
    _handlers.update(handlers)


def handler(hook: str) -> Function:
    """For one who takes its place, and calls it in turn."""
    return _handlers[hook]


def apply() -> None:
    """Wrap the targets of all rows that are connected, and no longer wait for an import."""
    compat.list_device_constructors()
    for patch in PATCHES:
        if patch.hook in _handlers and patch.after in sys.modules and patch not in _applied:
            _applied.add(patch)
            for path in patch.owners.split():
                # A module that has only just been imported is no attribute of its package yet.
                top = patch.after if f"{path}.".startswith(f"{patch.after}.") else path.partition(".")[0]
                rest = path.removeprefix(top).split(".")[1:]
                owner = functools.reduce(lambda found, name: getattr(found, name, None), rest, sys.modules.get(top))
                for name in patch.names.split():
                    _wrap(patch, owner, f"{path}.{name}", (name,) if patch.named else ())


def attach(hook: str, owner: Any, *given: Any) -> None:
    """Apply a row that names no owner. Its handler gets `given` first."""
    patch = next(patch for patch in PATCHES if patch.hook == hook)
    if not hasattr(getattr(owner, patch.names, None), "shardcheck_hook"):  # which a wrapper around ours inherits
        _wrap(patch, owner, patch.names, given)


def _wrap(patch: Patch, owner: Any, target: str, given: tuple[Any, ...]) -> None:
    name = target.rpartition(".")[2]
    original = getattr(owner, name, None)
    if original is None:
        if patch.required:
            raise MissingTarget(f"`{target}` does not exist in this release, and is needed: {patch.reason}")
        return
    if original not in _wrappers and owner is torch and inspect.isbuiltin(original):
        _unknown_to_compiler.append(original)
    wrapper = _wrapper(original, patch.hook, patch.compiled, given)
    setattr(owner, name, _wrappers.setdefault(original, wrapper) if patch.owners else wrapper)


def _wrapper(original: Function, hook: str, compiled: str, given: tuple[Any, ...]) -> Function:
    shielded = shield.Shielded(original)

    def handle(*args: Any, **kwargs: Any) -> Any:
        handler = graph_handler(hook) if stands_aside() else _handlers[hook]
        return handler(*given, original, *args, **kwargs) if handler else original(*args, **kwargs)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if compiled != TRACED and not in_compiled_code():
            if hook == "call" and id(args[0]) in unwatched:
                return original(*args, **kwargs)
            if stands_aside():
                return handle(*args, **kwargs)
            if shield.on_fault:
                return shielded.call(_handlers[hook], given, args, kwargs)
        elif compiled == SKIPPED:
            return original(*args, **kwargs)
        elif compiled == HIDDEN and compiled_depth:
            return _hidden(handle, *args, **kwargs)
        return _handlers[hook](*given, original, *args, **kwargs)

    vars(wrapper).update(shardcheck_hook=hook)
    compat.keep_scriptable(wrapper, original)
    return wrapper


def stands_aside() -> bool:
    """Whether the usual handlers must do nothing, as while a CUDA graph is captured."""
    global met_unknown_capture
    if _in_graph is not None or _aside:
        return True
    capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    met_unknown_capture |= capturing
    return capturing


def graph_handler(hook: str) -> Function | None:
    return (_in_graph or {}).get(hook)


def begin_graph(handlers: dict[str, Function]) -> None:
    global _in_graph
    _in_graph = handlers


def end_graph() -> None:
    global _in_graph
    _in_graph = None


@contextlib.contextmanager
def standing_aside() -> Iterator[None]:
    global _aside
    _aside += 1
    try:
        yield
    finally:
        _aside -= 1


def in_compiled_code() -> bool:
    return compat.is_compiling() or compiled_depth > 0


def run_compiled(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` with PyTorch's own `Module.__call__` in place."""
    global compiled_depth, has_compiled
    has_compiled = True
    while _unknown_to_compiler:  # it knows operators by their names, which now lead to our wrappers
        torch.compiler.allow_in_graph(_unknown_to_compiler.pop())
    compiled_depth += 1
    torch.nn.Module.__call__ = _plain_call  # type: ignore[method-assign]
    try:
        return function(*args, **kwargs)
    finally:
        compiled_depth -= 1
        if not compiled_depth:
            torch.nn.Module.__call__ = _wrappers[_plain_call]  # type: ignore[method-assign]


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str, default: Any = None) -> Any:
    return args[position] if position < len(args) else kwargs.get(name, default)


def with_argument(
    args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str, value: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if position < len(args):
        return (*args[:position], value, *args[position + 1 :]), kwargs
    return args, kwargs | {name: value}
