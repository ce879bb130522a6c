"""Records an unchanged PyTorch program, and steers it where the plan says so. docs/capture.md has the map.

This file builds the parts and joins them. Each part is given what it uses, and connects its own patches.
"""

import functools
import os

from torch import Tensor

from ..inject import imports, peers
from ..recorder import exits, segments, shield
from ..recorder.plan import Plan
from . import adapters, patches
from .audit.dealing import Dealing
from .audit.probes import Probes
from .audit.record import AuditRecord
from .intervene import (
    bypass,
    draws,
    following,
    lead_in,
    lift,
    loss_factor,
    noise,
    padding,
    pins,
    rotary,
    routing,
    stand_ins,
    start,
    twin,
)
from .intervene.balance import Balance
from .model.masters import Masters, may_train
from .model.sources import Sources
from .model.structure import Structure
from .observe.activations import Activations
from .observe.backward import Backwards
from .observe.batches import Batches
from .observe.by_hand import HandUpdates
from .observe.calls import Calls
from .observe.carried import Carried
from .observe.compiled import CompiledPasses
from .observe.context import Context
from .observe.gradients import Gradients
from .observe.graphs import Graphs
from .observe.muon import Muon
from .observe.optimizers import Updates
from .observe.passes import Passes
from .observe.randomness import Randomness
from .observe.steps import Steps
from .observe.weights import Weights
from .record import TensorRecord

_calls: Calls | None = None


def install() -> None:
    """Start watching. With no plan in the environment it does nothing."""
    if _calls is None and (path := os.environ.get("SHARDCHECK_PLAN")):
        plan = segments.for_new_process(Plan.read(path))
        if plan.in_fp32:
            lift.begin()
            imports.after_import("torch.distributed.fsdp", lambda _: patches.apply())  # before any policy is made
        _build(plan)
        for module in ("numpy.random", patches.MUON):
            imports.after_import(module, lambda _: patches.apply())


def tap(name: str, tensor: Tensor) -> Tensor:
    """Record `tensor` and its gradient as the output of a module called `name`, and return it."""
    if _calls is not None:
        _calls.tap(name, tensor)
    return tensor


def _build(plan: Plan) -> None:
    global _calls
    record = AuditRecord(plan) if plan.audit else TensorRecord(plan)
    shield.on_fault = None if plan.stop or plan.steer else record.fail
    structure = Structure(record, may_train)
    context = Context(record, structure, Masters(record, structure), Sources(record))

    activations, randomness = Activations(context), Randomness(context)
    weights, by_hand = Weights(context), HandUpdates(context)
    gradients, steps = Gradients(context, by_hand), Steps(context, weights, by_hand)
    passes = Passes(context, steps, weights, gradients, Batches(context), randomness.host)
    _calls = Calls(context, steps, weights, passes, activations, randomness)
    Muon(context, steps)
    CompiledPasses(context, steps, passes, randomness)
    backwards = Backwards(context, steps, weights, gradients, activations, randomness)
    graphs = Graphs(context, passes, backwards, Updates(context, steps, weights), randomness)

    interventions = context.interventions
    if steps.skipping and not plan.watch_replicas:
        interventions += [lead_in.LeadIn(context, steps)]
    if plan.steer:
        interventions += [start.StartingWeights(context), loss_factor.LossFactor(context)]
        interventions += [balance := Balance(context), routing.Routing(context, balance)]
        interventions += [stand_ins.StandIns(context), bypass.Bypass(context)]
        interventions += [carried := Carried(context, steps.seams, gradients)]
        interventions += [draws.Draws(context, randomness)]
    if plan.audit:
        interventions += [Probes(context)]
    if plan.deals:
        interventions += [Dealing(context)]
    if plan.in_fp32:
        interventions += [lift.Lift(context, passes)]
    if plan.pins:
        interventions += [pins.PinnedSettings(context), padding.PaddedLogits(context)]
    if plan.follow:
        interventions += [following.Following(context)]
    if plan.rotary:
        interventions += [rotary.OtherRotary(context)]
    if plan.twin:
        interventions += [twin.Twin(context)]
    if plan.dropout_off:
        pins.switch_dropout_off(structure)
    if plan.norms_frozen:
        structure.on_first_use.append(noise.freeze_batch_norm)
    interventions += [graphs]  # last, to see the starting weights as they are trained

    def when_opened() -> None:
        if not plan.segment:
            peers.claim(record.rank)
        structure.adapters.extend(adapters.detect())
        for intervention in interventions:
            intervention.opened()
        patches.connect(os_exit=exits.on_os_exit, sys_exit=exits.on_sys_exit, process_start=exits.on_process_start)
        exits.watch(record, finish=functools.partial(steps.finish, at_exit=True), start_again=lambda: _build(plan))
        patches.apply()

    def go_on() -> None:
        carried.retire()
        _build(segments.next_of(plan))

    steps.when_opened = when_opened
    steps.seams.finish, steps.seams.go_on = functools.partial(steps.finish, at_exit=True), go_on
    patches.apply()
