"""What happens when a module is called from outside any module, and when that call returns."""

from typing import Any

import torch
from torch import Tensor, nn

from ...recorder import exits
from ...recorder.tokens import DETAILED_ROUNDS, RECORDED_ROUNDS
from .. import compat, patches
from ..compat import Function
from ..model import naming
from ..model.structure import Node
from ..record import LABELS
from ..tensors import walk
from . import precision
from .batches import Batches
from .context import Component, Context, Pass, guarded
from .frozen import FrozenModels, Role
from .gradients import Gradients
from .host_draws import HostDraws
from .steps import Steps
from .tokens import Tokens
from .weights import Weights

ARGUMENT_NESTING = 4
MOST_PREVIEWS = 4  # more are an evaluation


def _is_training(inputs: list[Tensor]) -> bool:
    in_checkpoint = compat.in_function_forward() and not torch.is_inference_mode_enabled()  # a reentrant one
    return torch.is_grad_enabled() or (in_checkpoint and any(tensor.requires_grad for tensor in inputs))


class Passes(Component):
    def __init__(
        self, context: Context, steps: Steps, weights: Weights, gradients: Gradients, batches: Batches, host: HostDraws
    ) -> None:
        super().__init__(context)
        self.steps, self.weights, self.gradients, self.batches = steps, weights, gradients, batches
        self.host_draws, self.tokens, self.frozen = host, Tokens(context), FrozenModels(context)
        self._met_compiled = False
        self._surveys: dict[Node, precision.Survey] = {}
        if not self.record.plan.in_fp32:
            patches.connect(fp8_product=self._fp8_product)

    def begin(self, module: nn.Module | None, root: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Pass:
        """`module` is the one that was called, or None for a compiled function."""
        progress = self.progress
        exits.program_goes_on()
        arguments = [*walk(args, depth=ARGUMENT_NESTING), *walk(kwargs, depth=ARGUMENT_NESTING)]
        inputs = [tensor for _, tensor in arguments]
        training = _is_training(inputs)
        self.steps.end_step_if_over()
        if self.record.closing:
            progress.latest = Pass(-1, root, training, progress.compute)
            return progress.latest
        if training:
            self.gradients.check_cleared()
        fresh = not any(tensor.requires_grad for tensor in inputs)
        role = self.frozen.role(root, training) if fresh or not training else None
        self.weights.before_pass(root, training, role is Role.FROZEN)
        if training:
            self.steps.ledger.before_pass(root)
            self.steps.epochs.before_pass(self.steps.skipped + self.record.step)
            self.steps.epochs.write()
        for intervention in self.interventions:
            intervention.before_pass()
        if root not in self._surveys or not progress.routine.begun:
            self._surveys[root] = precision.Survey.of(root)
        compute, device = precision.at_start(self.adapters, root, self._surveys[root], inputs)
        current = progress.latest = Pass(-1, root, training, compute, role is not None, fresh=fresh)
        at_entry = self.batches.enters(current)
        if at_entry and (training or not progress.trained):
            progress.rounds = 1 if training and not progress.trained else progress.rounds + 1
        if progress.pass_count == 0:
            self.record.event("program", {"framework": "pytorch", "version": str(torch.__version__), "device": device})
        if training:
            progress.trained = True
            progress.compute = precision.coarser(progress.compute, compute)
        if (current.in_step or not progress.trained) and progress.rounds <= RECORDED_ROUNDS:
            self._record(current, device, module is None or self._runs_compiled(module), role)
            self.batches.record_inputs(current, arguments, at_entry)
            if module is not None:
                self.tokens.before_pass(current, root.module or module, args, kwargs)
        elif training:
            self.record.note(f"only the first {RECORDED_ROUNDS} forward passes of a step were recorded")
        elif at_entry and progress.trained and not progress.rounds and self._previews() < MOST_PREVIEWS:
            self._record(current, device, compiled=False)
            self.batches.record_inputs(current, arguments, at_entry)
            current.id, current.detailed = -1, False
        if self.interventions:
            data = self.batches.data_among(arguments, at_entry)  # only now: the caller's variables may have added some
            for intervention in self.interventions:
                intervention.batch(current, data, at_entry)
        self.host_draws.before_pass(current)
        return current

    def _previews(self) -> int:
        """A pass without gradients may read the batch before training does, so pins must reach it too."""
        return self.progress.pass_count - self.progress.passes_before_backward

    def _runs_compiled(self, module: nn.Module) -> bool:
        if self.record.plan.twin or (self.progress.routine.begun and not (patches.has_compiled or self._met_compiled)):
            return False
        found = any(map(compat.runs_compiled, naming.descendants(module)))
        self._met_compiled |= found
        return found

    def _record(self, current: Pass, device: str, compiled: bool, role: Role | None = None) -> None:
        current.id = self.progress.pass_count
        wanted = current.in_step or self.progress.rounds <= DETAILED_ROUNDS
        current.detailed = wanted and not self.record.plan.less_capture
        self.progress.pass_count += 1
        flags = {"tf32": precision.uses_tf32(device, self._surveys[current.root]) or None, "compiled": compiled or None}
        if role is Role.RESTING or (role and self.record.call("follows_frozen")):
            flags[role.value] = True
        fp8 = {} if self.record.plan.in_fp32 else precision.fp8_in(current.root)
        current.event = {
            "pass": current.id,
            "training": current.training,
            "compute": LABELS[current.compute],
            **flags,
            **fp8,
        }
        self.record.event("pass", current.event)

    def note_type(self, current: Pass, output: Tensor) -> None:
        """A model may enter autocast, or cast, inside its own forward, or keep a narrower cache."""
        compute = precision.in_use(current.compute, output.dtype, output.device.type)
        for dtype in self.tokens.cache_types(current):
            compute = precision.coarser(compute, dtype)
            if fp8 := precision.coarsest_fp8([dtype]):
                self.record.event("pass", current.event | {"fp8": fp8})
                current.event["fp8"] = fp8
        if compute == current.compute or self.record.closing:
            return
        current.compute = compute
        if current.training:
            self.progress.compute = precision.coarser(self.progress.compute, compute)
        if current.id >= 0:
            current.event["compute"] = LABELS[compute]
            self.record.event("pass", current.event)

    def _fp8_product(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        self._note_fp8([tensor for _, tensor in walk((args, kwargs))])
        return original(*args, **kwargs)

    @guarded
    def _note_fp8(self, operands: list[Tensor]) -> None:
        """For kernels that no module's settings tell of."""
        current = self.progress.latest
        if current is None or current.id < 0 or self.record.closing or "fp8" in current.event:
            return
        if fp8 := precision.coarsest_fp8(tensor.dtype for tensor in operands):
            current.event["fp8"] = fp8
            self.record.event("pass", current.event)

    def _ask_adapters(self, current: Pass) -> None:
        for adapter in self.adapters:
            for text in adapter.notes():
                self.record.note(text)
            if not (products := adapter.products()).items() <= current.event.items():
                current.event |= products
                self.record.event("pass", current.event)

    def end(self, current: Pass, result: Any) -> None:
        record = self.record
        if current.id >= 0 and not record.closing:
            self._ask_adapters(current)
        self.host_draws.after_pass(current)
        if not record.closing:
            self.batches.remember_outputs(result)
            self.tokens.after_pass(current, result)
        all_can_wait = self.progress.routine.begun and len(self.progress.routine.lasting) == len(
            self.structure.parameters
        )
        if (current.training and not all_can_wait) or record.closing:
            self.weights.read(current.root.all_parameters(), may_wait=True)
        awaited = (p for p in self.structure.parameters if p.holders and p.started and p.read_at != record.step)
        if record.closing and not any(awaited):
            self.steps.finish()
