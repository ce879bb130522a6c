"""Takes the program through an audit's four steps, and writes what the probes measure.

Step 1 runs as it is. Step 2 has an idle clip, and its passes are replayed before its update. In steps 3 and 4 the loss
is made large, so that a clip must act.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...recorder.record import Fields
from .. import compat, patches, placements
from ..compat import Function
from ..intervene.loss_factor import LossFactor
from ..model import masters, naming
from ..model.masters import Run
from ..model.structure import Parameter
from ..observe.context import Backward, Context, Intervention, Update, guarded, stack
from ..patches import argument
from ..tensors import first_floating, has_values, local, walk
from . import updates
from .leaks import Leaks
from .record import AuditRecord, digest, hash_of, key, read, samples, sums, total, wide
from .replay import Replay, State
from .slopes import Directions, Slopes
from .tracker import Site, Tracker

PROBED_STEP = 2
FACTORS = {2: 2.0**-16, 3: 2.0**6, 4: 2.0**7}
FP16_FACTORS = {2: 2.0**-4}
CLASS_LOSSES = ("cross_entropy", "nll_loss")
VALUE_LOSSES = (  # each value of the target is a label
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
)
CALLERS = 12  # frames that tell one call of `backward` in the program from another


class Factors(LossFactor):
    ended = False  # the program has skipped a step, perhaps for its large gradient

    def _factor_now(self) -> float:
        factor = (FP16_FACTORS if self.progress.compute == torch.float16 else FACTORS).get(self.record.step, 1.0)
        return min(factor, 1.0) if self.ended else factor

    def before_update(self, update: Update) -> None:
        """Without a clip, a large loss would throw the weights far away."""
        for group in update.optimizer.param_groups if self.progress.loss_factor > 1 else ():
            if isinstance(own := group.get("lr"), float):
                group["lr"] = own / self.progress.loss_factor
                update.undo.callback(group.__setitem__, "lr", own)


def _caller() -> str:
    frame = sys._getframe()
    places: list[tuple[str, int]] = []
    while frame.f_back is not None and len(places) < CALLERS:
        frame = frame.f_back
        if "shardcheck" not in frame.f_globals.get("__name__", ""):
            places.append((frame.f_code.co_filename, frame.f_lineno))
    return key(places)


def _was_received(tensor: Tensor) -> bool:
    """The graph begins with it, or with the buffer that it is a copy of."""
    node = tensor.grad_fn
    first = getattr(node.next_functions[0][0], "variable", None) if node and "Clone" in node.name() else tensor
    return first is not None and first.is_leaf and not isinstance(first, nn.Parameter)


class Probes(Intervention):
    record: AuditRecord

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.factors = Factors(context)
        self.slopes = Slopes(self.record, self.structure)
        self._attempt = 1  # steps, counting those that an overflow skips on any rank
        self._accumulation = self.progress.accumulation
        self._backwards = 0  # in this attempt
        self._rows = 0
        self._targets: list[Tensor] = []  # of the loss functions, for the first replayed pass
        self._reduced: dict[Parameter, Tensor] = {}  # the gradients' sums when backward last returned
        self._directions: Directions | None = None
        self._first_optimizers: list[Optimizer] = []
        self._replaying = self._narrow = False
        self._observed_call = patches.handler("call")
        observed_loss, observed_step = patches.handler("loss"), patches.handler("scaler_step")
        patches.connect(
            call=self._outer_call,
            loss=functools.partial(self._loss, observed_loss),
            scaler_step=functools.partial(self._scaler_step, observed_step),
        )

    # Passes.

    def _outer_call(self, original: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._replaying:
            return self._call(original, module, *args, **kwargs)
        run = functools.partial(self._observed_call, functools.partial(self._call, original), module, *args, **kwargs)
        return Replay.running.aside(run) if Replay.running else run()

    def _call(self, original: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(original, module, *args, **kwargs)
        if compat.in_backward():
            self.slopes.recomputations += 1
        if Replay.running is not None:
            return Replay.running.call(run, module)
        frame = stack.innermost()
        if self._replaying or not (frame and frame.begins_pass and frame.node is self.structure.node(module)):
            return run()
        replay = self._begin_pass(module, args, kwargs)
        result = replay.first_run(run) if replay else run()
        self._end_pass(result, args, kwargs)
        return result

    @guarded
    def _begin_pass(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Replay | None:
        current = self.progress.latest
        if current is None or not current.training or self.record.closing or len(stack.frames) > 1:
            return None
        self._rows = next((len(tensor) for _, tensor in walk((args, kwargs)) if tensor.dim()), 0)
        for _, tensor in walk((args, kwargs)):
            if tensor.requires_grad and has_values(tensor) and _was_received(tensor):
                self._watch_border("received", tensor)
        if self._attempt != PROBED_STEP:
            return None
        if not torch.is_grad_enabled():
            self.slopes.missed = "the model is called inside a reentrant checkpoint"
        self._narrow |= bool(current.event.get("tf32"))
        compiled = any(map(compat.runs_compiled, naming.descendants(module)))
        self.slopes.replays.append(Replay(current.id, module, (args, kwargs), self._state(module), compiled))
        return self.slopes.replays[-1]

    def _state(self, root: nn.Module) -> State:
        """A pass may move a teacher: frozen weights that start as copies of trained ones, or have changed since."""
        node = self.structure.node(root)
        starts = {p: self.record.starts[p.id]["hash"] for p in (node.all_parameters() if node else ()) if p.readable}
        trained = {start for p, start in starts.items() if p.part.tensor.requires_grad}
        frozen = (p for p in starts if not p.part.tensor.requires_grad)
        return State(root, [p for p in frozen if starts[p] in trained or hash_of(p.values) != starts[p]])

    @guarded
    def _end_pass(self, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        output = first_floating(result)
        if output is None or not output.requires_grad or self.record.closing:
            return
        self._watch_border("sent", output, from_data=bool(self.progress.latest and self.progress.latest.fresh))
        if output.dim() in (1, 2) and any(
            t.shape == output.shape and not t.is_floating_point() for _, t in walk((args, kwargs))
        ):
            self._watch_losses(output, (local(output) != 0), "sum")  # a loss for each token

    def _watch_border(self, side: str, tensor: Tensor, from_data: bool = False) -> None:
        """What one stage of a pipeline sends, the next receives, and its gradient goes back."""
        if self.record.world == 1 or self.record.step > PROBED_STEP or tensor.numel() < 2:
            return
        fields = {"side": side, "from_data": from_data or None, "value": hash_of(tensor)}

        def arrived(gradient: Tensor | None) -> None:
            handle.remove()  # a schedule may use the tensor again
            if self.record.is_open and gradient is not None and has_values(gradient):
                with compat.quiet():
                    self.record.measured("border", fields | digest(gradient))

        node, number = tensor.grad_fn, tensor.output_nr  # a node's hooks see what the tensor's own have left
        handle = node.register_prehook(lambda given: arrived(given[number])) if node else tensor.register_hook(arrived)

    # The weight of each token in the loss.

    def _loss(self, observed: Function, name: str, *args: Any, **kwargs: Any) -> Any:
        result, args = observed(name, *args, **kwargs), args[1:]
        if (name in CLASS_LOSSES or name in VALUE_LOSSES) and not compat.in_backward():
            with compat.without_function_modes():
                self._count_labels(name, result, args, kwargs)
        return result

    @guarded
    def _count_labels(self, name: str, result: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        target, ignored = argument(args, kwargs, 1, "target"), argument(args, kwargs, 4, "ignore_index", -100)
        node: Any = result.grad_fn
        if node is None or not has_values(target) or "shardcheck" in node.metadata:
            return
        node.metadata["shardcheck"] = True  # a tensor subclass calls the function a second time
        if name in VALUE_LOSSES:
            plain = all(value is None for value in (*args[2:], kwargs.get("weight")))
            varied = local(target).numel() and local(target).min() != local(target).max()  # unlike a GAN's two halves
            if plain and varied and target.shape == argument(args, kwargs, 0, "input").shape:
                labelled = torch.ones_like(local(target), dtype=torch.bool)
                self._watch_losses(result, labelled, kwargs.get("reduction", "mean"), name)
            return
        if target.is_floating_point():
            return
        labelled = local(target) != ignored
        if len(self.slopes.replays) == 1:
            self._targets.append(local(target).masked_fill(~labelled, -1))
        if argument(args, kwargs, 2, "weight") is None:
            self._watch_losses(result, labelled, argument(args, kwargs, 6, "reduction", "mean"))

    def _watch_losses(self, losses: Tensor, labelled: Tensor, reduction: str, of_values: str | None = None) -> None:
        values, count = wide(losses).clone(), int(labelled.sum())
        fields: Fields = {"labels": count, "rows": self._rows, "value": hash_of(values), "caller": _caller()}
        fields["of_values"] = of_values

        def arrived(gradient: Tensor | None) -> None:
            if not (self.record.is_open and count and gradient is not None and has_values(gradient)):
                return
            with compat.quiet():
                weights = (
                    wide(gradient)[labelled]
                    if gradient.dim()
                    else wide(gradient) / (count if reduction == "mean" else 1)
                )
                sizes = {"least": weights.min(), "most": weights.max(), "share": total(values * wide(gradient))}
                self.record.event("weighting", fields | {name: float(size) for name, size in sizes.items()})

        losses.register_hook(arrived)

    # Backward.

    def before_backward(self, backward: Backward) -> None:
        if self.progress.accumulation is not self._accumulation:  # a new step, or the gradients were dropped
            self._accumulation = self.progress.accumulation
            self.factors.ended |= self._backwards > 0 and self.record.step > PROBED_STEP
            missed = self.slopes.missed
            self.slopes.forget()
            self.slopes.missed = missed
        self.factors.before_backward(backward)
        fields: Fields = {"caller": _caller(), "factor": self.progress.loss_factor, "scale": self.progress.loss_scale}
        losses = [(backward.roots[index], backward.seeds[index]) for index in backward.losses]
        fields["loss"] = sum(float(total(wide(root) * (1 if seed is None else wide(seed)))) for root, seed in losses)
        if self._attempt in (PROBED_STEP, PROBED_STEP + 1) and not self._backwards:
            fields["leftover"] = self._with_gradient(self.structure.parameters)
        if self._attempt == PROBED_STEP:
            self.slopes.watch(backward)
            backward.undo.callback(self._after_backward)
        self._backwards += 1
        self.record.event("backward", fields)

    def _with_gradient(self, parameters: list[Parameter]) -> list[int]:
        held = ((parameter.id, self.structure.gradient(parameter)) for parameter in parameters)
        return [number for number, gradient in held if gradient is not None and bool(local(gradient).any())]

    def before_early_backward(self, roots: list[Any], undo: contextlib.ExitStack) -> None:
        self.factors.before_early_backward(roots, undo)
        if self._attempt == PROBED_STEP:
            self.slopes.missed = "a function runs backward inside its forward"

    @guarded
    def _after_backward(self) -> None:
        for parameter in self.structure.parameters:
            if (gradient := self.structure.gradient(parameter)) is not None:
                self._reduced[parameter] = sums(gradient)

    # Updates.

    def _scaler_step(self, observed: Function, *args: Any, **kwargs: Any) -> Any:
        """Every rank gets here, also one that skips its update."""
        self._end_attempt(argument(args, kwargs, 2, "optimizer"))
        return observed(*args, **kwargs)

    def before_update(self, update: Update) -> None:
        optimizer = update.optimizer
        if self.record.step == 1:
            self._first_optimizers.append(optimizer)
        self._end_attempt(optimizer)
        self.factors.before_update(update)
        held = [tensor for group in optimizer.param_groups for tensor in group["params"] if tensor.requires_grad]
        strays = [tensor for tensor in held if tensor.grad is None and not self.structure.parameter(tensor)]
        strays += [p.part.tensor for p in self.masters.free if p.part.tensor.grad is None]
        updated = self._held(optimizer) if strays else None
        left_out = [p for p in self.structure.parameters if updated is not None and p not in updated]
        self.record.event("update", {"strays": len(strays), "left_out": self._with_gradient(left_out)})
        if self.record.step <= PROBED_STEP:
            update.undo.callback(self._after_update, list(updates.before(optimizer, self.masters)))

    @guarded
    def _after_update(self, sampled: list[tuple[Tensor, Fields]]) -> None:
        for tensor, fields in sampled:
            if has_values(tensor):
                self.record.measured("formula", fields | {"after": samples(tensor)})

    def gradient(self, update: Update, tensor: Tensor, gradient: Tensor, runs: list[Run]) -> None:
        values, ranks = placements.summand(gradient)
        held = placements.ranges(tensor)
        misplaced = placements.ranges(gradient) != held
        if misplaced and held and not ranks and values.shape == tensor.shape:  # whole, for a weight that is split
            for axis, spans in enumerate(held):
                values = torch.cat([values.narrow(axis, first, count) for first, count in spans], axis)
            misplaced = False
        if misplaced:
            for run in runs:  # only a collective could put it together
                self.record.event("gradient", {"parameter": run.parameter.id, "partial": True, "count": run.count})
            return
        scale, directions = getattr(update.optimizer, "grad_scale", None), self._directions
        for run in runs:
            parameter, own = run.parameter, wide(run.of(values)) / (1 if scale is None else float(scale))
            fields: Fields = {"parameter": parameter.id, "first": run.first, "samples": samples(own)}
            fields["partial"] = bool(ranks) or None
            if directions and parameter in directions.of:
                step = directions.step(parameter).reshape(-1)[run.first : run.first + run.count]
                fields["slope"] = total(own * step.to(own.device))
            if directions and parameter in self._reduced and tensor is parameter.part.tensor:
                fields["before"] = self._reduced[parameter]
            fields["flat"] = tensor is not parameter.part.tensor or None
            self.record.measured("gradient", fields | digest(own))

    @guarded
    def _end_attempt(self, optimizer: Optimizer) -> None:
        if self._backwards:
            self._directions = None
            if self._attempt == PROBED_STEP:
                self._probe(optimizer)
            self._attempt, self._backwards = self._attempt + 1, 0

    # Replays.

    def _held(self, optimizer: Optimizer) -> dict[Parameter, bool]:
        """The weights of all optimizers, and whether each is updated along with this one's."""
        together = self._first_optimizers if optimizer in self._first_optimizers else [optimizer]
        held: dict[Parameter, bool] = {}
        for one in masters.optimizers():
            steps = one in together or masters.is_wrapper(optimizer)
            for tensor in (tensor for group in one.param_groups for tensor in group["params"]):
                held |= {run.parameter: steps or held.get(run.parameter, False) for run in self.masters.runs(tensor)}
        return held

    def _stepped(self, optimizer: Optimizer) -> list[Parameter]:
        """The weights that this step trains. With a sharded optimizer, other ranks hold the rest."""
        held = self._held(optimizer)
        sharded = self.record.world > 1 and (bool(self.masters.mapped) or masters.any_wrapper())
        trainable = (p for p in self.structure.parameters if p.part.tensor.requires_grad and p.readable)
        return [p for p in trainable if held.get(p, sharded) and p.values.is_floating_point()]

    def _weights_changed(self) -> None:
        for adapter in self.adapters:
            adapter.weights_changed()
        torch.clear_autocast_cache()

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """Neither the observers nor the program notice what runs here."""
        states = [self._state(root) for root in dict.fromkeys(replay.root for replay in self.slopes.replays)]
        frames, stack.frames = stack.frames, []
        self.record.is_open, self.record.is_over, self._replaying = False, True, True
        try:
            with compat.force_eager() if compat.compiler_is_loaded() else contextlib.nullcontext():
                yield
        except Exception as error:  # the program's own code has raised it
            self.slopes.missed = f"a replayed pass raised {type(error).__name__}: {str(error)[:200]}"
        finally:
            self.record.is_open, self.record.is_over, self._replaying, stack.frames = True, False, False, frames
            self._weights_changed()
            for state in states:
                state.restore()

    def _describe(self, module: nn.Module) -> Fields:
        node = self.structure.node(module)
        return {"module": node.name if node else "", "class": naming.class_name(module)}

    def _probe(self, optimizer: Optimizer) -> None:
        slopes, narrow = self.slopes, self._narrow or self.progress.compute.itemsize < torch.float32.itemsize
        directions = Directions(self.record, self._stepped(optimizer), narrow)
        events: list[tuple[str, Fields]] = []
        if not slopes.replays:
            slopes.missed = "the step's passes run inside a compiled function, or ran in the step before"
        else:
            with self._aside():
                leaks = Leaks(slopes.replays[0], self._targets or slopes.labels(), self._describe)
                bases = {replay: self._repeat(replay, leaks, events) for replay in slopes.replays}
                events += [("leak", leaks.measure(kind)) for kind in leaks.masks]
                slopes.straighten(bases)
                slopes.measure(directions, bases, self._weights_changed)
        for event in events:
            self.record.event(*event)
        slopes.write(directions)
        calls = (module for replay in slopes.replays for module, _ in replay.outputs.values())
        order = {node: index for index, node in enumerate(dict.fromkeys(map(self.structure.node, calls)))}
        for parameter, direction in directions.of.items():
            holders = [node for held in parameter.holders for node in (held, held.parent) if node in order]
            fields = {"parameter": parameter.id, "direction": direction, "size": directions.size(parameter)}
            self.record.event("moved", fields | {"order": order[holders[0]] if holders else parameter.id})
        self.record.event("probed", {"missed": slopes.missed, "doubts": sorted(self._doubts()), "narrow": narrow})
        self._directions, self.slopes, self._targets = directions, Slopes(self.record, self.structure), []

    def _doubts(self) -> set[str]:
        """What may be meant to change the gradient, and was not followed."""
        found = set(self.slopes.doubts)
        for replay in self.slopes.replays:
            found |= replay.tracker.doubts
            for module in naming.descendants(replay.root):
                if isinstance(module, torch.jit.ScriptModule):
                    found.add("hidden")
                if compat.has_backward_hooks(module):
                    found.add("hook")
                if isinstance(module, nn.parallel.DistributedDataParallel) and compat.has_communication_hook(module):
                    found.add("hook")
        if self._backwards > 1 and len(masters.optimizers()) > 1 and len({r.root for r in self.slopes.replays}) > 1:
            found.add("models")
        return found

    def _repeat(self, replay: Replay, leaks: Leaks, events: list[tuple[str, Fields]]) -> Tracker:
        """With nothing changed."""
        differences: list[Fields] = []

        def compare(call: Site, module: nn.Module, output: Tensor) -> None:
            if replay is leaks.replay:
                leaks.keep(call, output)
            if call in replay.outputs:
                differences.append({"error": replay.difference(call, output)} | self._describe(module))

        def tracker() -> Tracker:
            following = self.slopes.tracker(replay)
            following.on_output = compare
            return following

        unreached = (p for p in self.structure.parameters if id(p.part.tensor) not in self.slopes.trained)
        replay.cuts.gathered = {id(p.part.tensor) for p in unreached if p in self._reduced or self.masters.mapped}
        base = replay.again(tracker)
        replay.cuts.held = True
        self.slopes.doubts |= base.doubts | ({"function"} if base.functions - replay.tracker.functions else set())
        first = next((one for one in read(differences) if one["error"]), None)
        fields = {
            "first": first,
            "worst": max((one["error"] for one in differences), default=0),
            "compiled": replay.compiled,
        }
        events.append(("repeat", fields))
        return base
