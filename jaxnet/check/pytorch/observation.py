"""One forward and one backward pass of PyTorch code, in which every operator is watched."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import jax
import numpy as np
import torch

from jaxnet.check.access.adapters import TORCH, are_equal
from jaxnet.check.attempts import Refusal, undoing, users_code
from jaxnet.check.pytorch import generators
from jaxnet.check.pytorch.calls import Call, Session
from jaxnet.check.pytorch.generators import RandomState
from jaxnet.check.pytorch.graphs import Tensor, leaves_behind, nodes_behind
from jaxnet.check.pytorch.loans import Loan, gradient_in
from jaxnet.check.pytorch.spy import Spy
from jaxnet.core.trees import Tree


@dataclass(frozen=True, eq=False)
class Observation:
    """What the passes showed. The user's tensors go by their `id`.

    Attributes:
        session: The one in which they ran, which is over.
        spy: What watched them.
        outputs: The float outputs.
        rules: The `Function` classes in their graph.
        attached: The tensors that came from a graph made before the call.
        in_graph: The tensors whose stand-ins are leaves of the graph.
        missed: The tensors that are such leaves themselves, since they were read out of sight,
            as in another thread.
        changed: The tensors whose stand-ins were changed.
        cotangents: Those for the outputs with a graph.
        gradients: What each private leaf got, by its own `id`. Empty if no backward pass ran.
        draws: Whether the function draws from PyTorch's generators.
        random: The random state that later calls should start from.
    """

    session: Session
    spy: Spy
    outputs: Tree
    rules: list[type]
    attached: list[Tensor]
    in_graph: set[int]
    missed: dict[int, Tensor]
    changed: set[int]
    cotangents: list[Tensor]
    gradients: dict[int, Tensor | None]
    draws: bool = False
    random: RandomState = ()


def observe(
    call: Call, seed: int, differentiates: bool, weights: Sequence[Tensor] = ()
) -> Observation:
    """Run the forward pass, and the backward pass if it `differentiates`.

    The `weights` are borrowed before it starts. All threads share the generators, so their state
    is left alone if what has advanced it may be another thread.
    """
    random, by_another, loans = generators.random_state(), False, list[Loan]()

    def put_back() -> None:
        generators.set_random_state(() if by_another else random)
        for loan in loans:
            if loan.originals:
                loan.reach.replace_leaked(loan.originals)

    with undoing() as undo:
        undo.add(put_back)
        with call.session(eager=True) as session, users_code():
            loans.append(session.loan)
            session.watcher = spy = Spy(session.loan)
            for module in call.modules:
                spy.meet(module)
            for weight in weights:
                session.loan.stand_in_for(weight)
            seen = _both_passes(session, spy, seed, differentiates)
            has_advanced = generators.has_advanced(random)
            draws = has_advanced and (spy.may_draw or _is_random(session, seen.outputs))
            by_another = has_advanced and not draws
    is_alone = threading.active_count() == 1 and not by_another  # it may draw at other points
    return replace(seen, draws=draws, random=random if draws or is_alone else ())


def cotangents_for(outputs: Sequence[Tensor], seed: int, masked: bool = True) -> list[Tensor]:
    """Random signs and sizes near 1, or +1 for a lone number. Infinite outputs may be `masked`."""
    is_lone, rng = sum(y.numel() for y in outputs) == 1, np.random.default_rng(seed)
    drawn = TORCH.uniform([y.detach().real for y in outputs], rng)
    return [
        torch.empty_like(y).copy_(
            (y.isfinite() | (not masked)) * (1 if is_lone else u + u.sign() / 2)
        )
        for y, u in zip(outputs, drawn, strict=True)
    ]


def _both_passes(session: Session, spy: Spy, seed: int, differentiates: bool) -> Observation:
    loan, outputs = session.loan, _forward(session, spy)
    # What C++ or another thread has computed seems to come from nowhere too, but is new each time.
    strangers, spy.strangers = spy.strangers, {}
    if strangers:
        _forward(session, spy)
    attached = [tensor for key, tensor in strangers.items() if key in spy.strangers]
    spy.is_in_forward, upstream = False, leaves_behind(attached)

    live = [y for y in jax.tree.leaves(outputs) if y.requires_grad]
    leaves, cotangents, gradients = leaves_behind(live), cotangents_for(live, seed), {}
    if differentiates:
        session.call = replace(session.call, upstream=upstream.keys())
        with suppress(Refusal), users_code():  # the check runs it again, and says why
            session.backward(live, [dy.clone() for dy in cotangents])
            gradients = {key: gradient_in(leaf) for key, leaf in loan.own.items()}
    unknown = {key: a for key, a in leaves.items() if not spy.is_known(a) and key not in upstream}
    return Observation(
        session,
        spy,
        outputs,
        rules=[node._forward_cls for node in nodes_behind(live) if hasattr(node, "_forward_cls")],
        attached=attached,
        in_graph={id(loan.originals[key]) for key in leaves if key in loan.originals},
        missed={key: leaf for key, leaf in unknown.items() if session.is_users(leaf)},
        changed={id(tensor) for tensor in loan.originals.values() if loan.has_changed(tensor)},
        cotangents=cotangents,
        gradients=gradients,
    )


def _forward(session: Session, spy: Spy) -> Tree:
    for tensor in (handed := session.handed(session.tensors)):
        spy.know(tensor)
    return session.run(handed)


def _is_random(session: Session, outputs: Tree) -> bool:
    """Whether another call gives other outputs, as if TorchScript or a kernel had drawn for it."""
    before = [y.detach().clone() for y in jax.tree.leaves(outputs)]
    session.rewind()
    again = jax.tree.leaves(session.run(session.handed(session.tensors)))
    return not all(map(are_equal, before, again))
