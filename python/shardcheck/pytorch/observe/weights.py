"""Starts parameters (pins and stirring), and records their values at each step."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from ..intervene import padding
from ..tensors import fingerprint, has_values
from . import graph

if TYPE_CHECKING:
    from ..model.structure import Node, Parameter
    from ..session import Session


def prepare(session: Session, root: Node, training: bool) -> None:
    """Before a pass: declare what is new or was reloaded, and start what is about to be trained."""
    structure = session.structure
    first_step = session.step == 1
    if session.step == 2 and training and session.world > 1:
        for parameter in (p for node in root.tree() for p in node.parameters.values() if p.read_at < 2):
            parameter.before_forward = parameter.before_forward or fingerprint(parameter.values)
    if not first_step and (root.id >= 0 or not training):
        return
    structure.regrow(root)
    parameters = structure.declare(root.tree())
    starts = training or session.plan.pins is not None
    if starts:
        parameters += session.masters.adopt()
    if first_step:
        for parameter in parameters:
            if fingerprint(parameter.values) != parameter.fingerprint:
                structure.write(parameter)
    if starts:
        start(session, parameters)


def start(session: Session, parameters: Iterable[Parameter]) -> None:
    waiting = list(dict.fromkeys(parameter for parameter in parameters if not parameter.started))
    for parameter in waiting:
        parameter.started = True
    if not waiting or not session.plan.steer:
        return
    session.recorder.place()
    for parameter in waiting:
        values = parameter.values
        if values.is_floating_point() and session.recorder.start(parameter.id, 0, values):
            parameter.stirred, parameter.stirred_at = True, graph.sequence_number()
            parameter.fingerprint = fingerprint(values)
        padding.watch(session, parameter)
    session.masters.start()
    for adapter in session.adapters:
        adapter.weights_changed()
    torch.clear_autocast_cache()


def read(session: Session, parameters: Iterable[Parameter], may_wait: bool = False) -> None:
    """Record the weights that this step has not recorded yet."""
    waiting = session.routine.lasting if may_wait and session.routine.begun and not session.closing else ()
    for parameter in parameters:
        if parameter in waiting or parameter.read_at == session.step or not has_values(parameter.part.read()):
            continue
        parameter.read_at = session.step
        session.recorder.tensor("weight", {"parameter": parameter.id}, parameter.values)
        if session.step == 1:
            check_lasted(session, parameter)
        elif session.step == 2:
            session.masters.lookalikes.check_update(parameter)
            if parameter.before_forward and not session.gathers_late:
                session.gathers_late = parameter.before_forward != fingerprint(parameter.values)


def read_tree(session: Session, root: Node) -> None:
    read(session, (parameter for node in root.tree() for parameter in node.parameters.values()), may_wait=True)


def read_after_backward(session: Session) -> None:
    """A GPU is now busy for a while. A weight can wait so long if, at the first step, it was still the same."""
    routine, parameters = session.routine, session.structure.parameters
    if routine.begun:
        read(session, (parameter for parameter in parameters if parameter.started and parameter in routine.lasting))
    elif session.recorder.sketches() and not session.stepped and not routine.lasting:
        held = (p for p in parameters if p.started and p.read_at and has_values(p.part.read()))
        routine.lasting = {p for p in held if fingerprint(p.values) == p.fingerprint}


def check_lasted(session: Session, parameter: Parameter) -> None:
    now = fingerprint(parameter.values)
    if parameter.stirred and now != parameter.fingerprint:
        text = "the program overwrote the starting weights that shardcheck gave it"
        session.unsure(text, stir=not session.plan.pins)
    parameter.fingerprint = now


def check_unread(session: Session, roots: list[Any]) -> None:
    """A program may compute with a parameter before its first pass, and so with the values that it had before."""
    if session.step > 1 or not any(parameter.stirred for parameter in session.structure.parameters):
        return
    for node in graph.nodes_behind(roots):
        for earlier, _ in node.next_functions:
            parameter = session.structure.parameter(earlier.variable) if hasattr(earlier, "variable") else None
            if parameter and parameter.stirred and node._sequence_nr() < parameter.stirred_at:
                text = "the program read its starting weights before shardcheck had changed them"
                session.unsure(text, stir=not session.plan.pins)
