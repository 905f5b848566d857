"""A program run one operation at a time, forwards and then backwards, with every value kept."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxnet.check.programs import jaxprs
from jaxnet.check.programs.jaxprs import Equation, Jaxpr, log_cause
from jaxnet.check.programs.operations import (
    Operation,
    is_ref,
    on_shards,
    operation_of,
    plain,
    pull,
    push,
)
from jaxnet.core.trees import Tree, combine, is_array, is_inexact, partition, refill

PIECES = 32
"""The most rows that one operation stacks or unstacks, since compiling slows with their number."""


@dataclass(eq=False)
class Value:
    """An array that the program held.

    Attributes:
        tangent: How it moves as the arguments move at random, or None if no derivative reaches it.
        cotangent: What the backward pass sends it, or None if the result does not depend on it.
        name: The name of a parameter that it was passed as.
    """

    array: Any
    tangent: Any = None
    cotangent: Any = None
    name: str = ""

    @property
    def is_live(self) -> bool:
        return self.tangent is not None


@dataclass(eq=False)
class _Ref:
    contents: Value


class Place(NamedTuple):
    """An equation after those that hold it, the iterations of their loops, and their shard_map."""

    calls: tuple[Equation, ...] = ()
    iterations: tuple[int, ...] = ()
    shard_map: Equation | None = None

    def at(self, iteration: int) -> "Place":
        return self._replace(iterations=(*self.iterations, iteration))


@dataclass(eq=False)
class Step:
    """One run of one operation. It has `gradients` if it lies between arguments and result."""

    operation: Operation
    operands: list[Value]
    results: list[Value]
    place: Place
    gradients: list[Any] = field(default_factory=list)

    @property
    def equation(self) -> Equation:
        return self.place.calls[-1]

    @property
    def arrays(self) -> list[Any]:
        return [value.array for value in self.operands]


def typed(array: Any, like: Any) -> Any:
    """A NumPy array with the dtype and the sharding of `like`."""
    sharding = like.sharding if getattr(like, "committed", False) else None
    return jax.device_put(np.asarray(array).astype(like.dtype), sharding)


def trace(f: Callable[..., Tree], args: tuple[Tree, ...]) -> tuple[Jaxpr, list[tuple[str, Any]]]:
    """The jaxpr of `f(*args)`, and the name and value of each array that it takes.

    A Python float counts as an array, unless `f` needs its value, as to branch on it.
    """
    leaves, labels = jax.tree.leaves(args), argument_names(f, args)
    floats = [i for i, leaf in enumerate(leaves) if is_inexact(leaf) and not is_array(leaf)]

    def traced(floats: list[int]) -> tuple[Jaxpr, list[tuple[str, Any]]]:
        taken = {i: jnp.asarray(a) for i, a in enumerate(leaves) if is_array(a) or i in floats}

        def flat(arrays: dict[int, Any]) -> list[Any]:
            whole = refill(args, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
            return jax.tree.leaves(partition(f(*whole), is_array)[0])

        return jax.make_jaxpr(flat)(taken), [(labels[i], array) for i, array in taken.items()]

    # A fault that has nothing to do with these floats raises again from the last trace.
    with suppress(Exception):
        return traced(floats)
    allowed: list[int] = []
    for i in floats:
        with suppress(Exception):
            traced([*allowed, i])
            allowed.append(i)
    return traced(allowed)


def argument_names(f: Callable[..., Tree], args: tuple[Tree, ...]) -> Sequence[str]:
    """A name for each leaf of the arguments, such as `params['w']`."""
    return jax.api_util.debug_info("jaxnet", f, args, {}).arg_names or ()


class Tape:
    """The steps of one run, with loops unrolled.

    Attributes:
        steps: In the order in which they ran.
        entered: For each equation that was reached, whether the programs in it were stepped
            through. Otherwise it is one step.
    """

    def __init__(self, enters: Callable[[Equation, bool], bool], seed: int) -> None:
        """`enters(equation, is_live)` says whether to step through the programs of an equation."""
        self.steps: list[Step] = []
        self.entered: dict[Equation, bool] = {}
        self._enters, self._rng = enters, np.random.default_rng(seed)
        self._without_jvp: set[Operation] = set()

    def noise(self, like: Any) -> Any:
        """Random floats of the same type as `like`, or None if it holds no floats."""
        return typed(self._rng.normal(size=np.shape(like)), like) if is_inexact(like) else None

    def cotangents_for(self, results: Sequence[Any]) -> list[Any]:
        """1 for a scalar, as `jax.grad` sends, and random numbers for an array."""
        floats = partition(list(results))[0]
        return list(
            jax.tree.map(lambda a: self.noise(a) if np.ndim(a) else jnp.ones_like(a), floats)
        )

    def run(self, jaxpr: Jaxpr, operands: Sequence[Any], place: Place | None = None) -> list[Any]:
        """Step through a jaxpr, and give its results."""
        inner: Jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        place = place or Place()
        known = dict(zip(inner.invars, operands, strict=True))
        for operand, name in zip(operands, inner.debug_info.arg_names or (), strict=False):
            if isinstance(operand, Value) and not name.startswith(
                ("args[", "flat_args[", "arrays[")
            ):
                operand.name = operand.name or name
        for var, const in zip(inner.constvars, getattr(jaxpr, "consts", ()), strict=True):
            known[var] = _Ref(Value(const[...])) if is_ref(var.aval) else _constant(const, place)

        def read(atom: Any) -> Any:
            return _constant(atom.val, place) if isinstance(atom, core.Literal) else known[atom]

        for equation in inner.eqns:
            here = place._replace(calls=(*place.calls, equation))
            results = self._equation(equation, list(map(read, equation.invars)), here)
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, inner.outvars))

    def pull_back(self, results: Sequence[Value], cotangents: Sequence[Any]) -> None:
        """Send cotangents from the results to every value that they depend on."""
        arrived = self.send_back(_added({}, results, cotangents), keep=True)
        for argument, cotangent in arrived.items():
            argument.cotangent = cotangent

    def send_back(self, cotangents: dict[Value, Any], keep: bool = False) -> dict[Value, Any]:
        """What reaches the arguments of these cotangents. With `keep`, the steps record theirs."""
        for step in reversed(self.steps):
            if any(value in cotangents for value in step.results):
                received = [cotangents.pop(value, None) for value in step.results]
                live = [value.tangent for value in step.operands]
                try:
                    gradients = pull(step.operation, step.arrays, live, received)
                except Exception:  # It has no reverse mode, and what lies before it still counts.
                    log_cause("reverse mode for one step")
                    gradients = list(map(self.noise, live))
                _added(cotangents, step.operands, gradients)
                if keep:
                    step.gradients = gradients
                    for value, cotangent in zip(step.results, received, strict=True):
                        value.cotangent = cotangent
        return cotangents

    def _step(self, operation: Operation, operands: list[Value], place: Place) -> list[Value]:
        arrays, tangents = [v.array for v in operands], [v.tangent for v in operands]
        if not any(value.is_live for value in operands):
            values = list(map(Value, operation.run(*arrays)))
        elif pushed := self._pushed(operation, arrays, tangents):
            values = list(map(Value, *pushed))
            if jaxprs.is_rule(place.calls[-1]) and not any(value.is_live for value in values):
                # A rule that drops every tangent must not take itself off the gradient's path.
                values = list(map(Value, pushed[0], _zeros(pushed[0])))
        else:  # JAX takes every float from a custom_vjp to be live. Its function shows what moves.
            if not (pushed := self._pushed(plain(operation), arrays, tangents)):
                results = operation.run(*arrays)
                pushed = results, list(map(self.noise, results))
            values = list(map(Value, pushed[0], combine(pushed[1], _zeros(pushed[0]))))
        self.steps.append(Step(operation, operands, values, place))
        return values

    def _pushed(self, operation: Operation, arrays: list[Any], tangents: list[Any]) -> Any:
        """What `push` gives, or None if the operation has no forward mode."""
        try:
            return None if operation in self._without_jvp else push(operation, arrays, tangents)
        except Exception:
            log_cause("forward mode for one step")
            self._without_jvp.add(operation)
            return None

    def _equation(self, equation: Equation, operands: list[Any], place: Place) -> list[Any]:
        name = equation.primitive.name
        values = [item.contents if isinstance(item, _Ref) else item for item in operands]
        self.entered.setdefault(equation, False)
        if name in ("new_ref", "freeze"):
            return [_Ref(values[0])] if name == "new_ref" else values
        loops = {"cond": self._cond, "while": self._while, "scan": self._scan}
        walk = (loops | {"shard_map": self._shard_map}).get(name)
        walk = walk or (self._call if jaxprs.body(equation) else None)
        live = any(value.is_live for value in values)
        if walk and self._enters(equation, live):
            count = len(self.steps)
            try:
                results = walk(equation, operands, place)
            except NotImplementedError:  # It is run whole, and `entered` says so.
                del self.steps[count:]
            else:
                self.entered[equation] = True
                return results
        results = self._step(operation_of(equation, place.shard_map), values, place)
        refs = [item for item in operands if isinstance(item, _Ref)]
        for ref, contents in zip(refs, results[len(equation.outvars) :], strict=True):
            ref.contents = contents
        return results[: len(equation.outvars)]

    def _call(self, equation: Equation, operands: list[Any], place: Place) -> list[Any]:
        return self.run(jaxprs.body(equation), operands, place)

    def _cond(self, equation: Equation, operands: list[Any], place: Place) -> list[Any]:
        branch, *others = np.unique(operands[0].array)
        if others:
            raise NotImplementedError("the shards take different branches")
        return self.run(equation.params["branches"][branch], operands[1:], place)

    def _while(self, equation: Equation, operands: list[Any], place: Place) -> list[Any]:
        params, count = equation.params, 0
        middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = operands[end:]
        while True:
            (going,) = self.run(params["cond_jaxpr"], operands[:middle] + carry, place.at(count))
            if not np.any(going.array):
                return carry
            new = self.run(params["body_jaxpr"], operands[middle:end] + carry, place.at(count))
            if not np.all(going.array):  # Under vmap, each member stops in its own time.
                if place.shard_map:
                    raise NotImplementedError("the shards stop at different times")
                pairs = zip(new, carry, strict=True)
                new = [self._step(_SELECT, [going, *pair], place)[0] for pair in pairs]
            carry, count = new, count + 1

    def _scan(self, equation: Equation, operands: list[Any], place: Place) -> list[Any]:
        body, length = equation.params["jaxpr"], equation.params["length"]
        if not length:
            raise NotImplementedError("the loop is empty")

        def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            return sum(a.aval.ndim == b.ndim for a, b in zip(outer, inner, strict=True))

        carried = unstacked(equation.outvars, body.out_avals)
        fixed = unstacked(equation.invars, body.in_avals) - carried
        carry = operands[fixed : fixed + carried]
        columns = [self._unstack(value, place) for value in operands[fixed + carried :]]
        rows: list[Any] = [None] * length
        for i in range(length)[:: -1 if equation.params["reverse"] else 1]:
            row = [column[i] for column in columns]
            results = self.run(body, operands[:fixed] + carry + row, place.at(i))
            carry, rows[i] = results[:carried], results[carried:]
        return carry + [self._stack(list(column), place) for column in zip(*rows, strict=True)]

    def _unstack(self, value: Value, place: Place) -> list[Value]:
        if isinstance(value, _Ref):
            raise NotImplementedError("the loop scans over a ref")
        if len(value.array) <= PIECES:
            return self._step(_UNSTACK, [value], place)
        halves = self._step(_HALVE, [value], place)
        return [row for half in halves for row in self._unstack(half, place)]

    def _stack(self, rows: list[Value], place: Place) -> Value:
        if len(rows) <= PIECES:
            return self._step(_STACK, rows, place)[0]
        halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        return self._step(_JOIN, [self._stack(half, place) for half in halves], place)[0]

    def _shard_map(self, equation: Equation, operands: list[Any], place: Place) -> list[Any]:
        params, body = equation.params, equation.params["jaxpr"]
        if place.shard_map or any(isinstance(item, _Ref) for item in operands):
            raise NotImplementedError("the shard_map is inside another, or takes a ref")
        entry = on_shards(equation, _PASS, params["in_specs"], body.invars)
        shards = self._step(entry, operands, place)
        shards = self.run(body, shards, place._replace(shard_map=equation))
        return self._step(
            on_shards(equation, _PASS, body.outvars, params["out_specs"]), shards, place
        )


def _constant(array: Any, place: Place) -> Value:
    if place.shard_map is None:
        return Value(array)
    params = place.shard_map.params
    sizes = [params["mesh"].shape[axis] for axis in params["newly_manual_axes"]]
    return Value(jnp.stack([array] * (1 if params["check_vma"] else int(np.prod(sizes))), -1))


def _zeros(arrays: Sequence[Any]) -> list[Any]:
    return [jnp.zeros_like(array) if is_inexact(array) else None for array in arrays]


def _added(sums: dict[Value, Any], values: Sequence[Value], gradients: Sequence[Any]) -> Any:
    for value, gradient in zip(values, gradients, strict=True):
        if value.is_live and gradient is not None:
            sums[value] = sums[value] + gradient if value in sums else gradient
    return sums


def _select(going: Any, new: Any, old: Any) -> list[Any]:
    return [jnp.where(jnp.expand_dims(going, range(going.ndim, jnp.ndim(new))), new, old)]


_PASS = Operation("pass", lambda *arrays: arrays)
_SELECT = Operation("select", _select)
_UNSTACK = Operation("unstack", lambda array: list(jnp.asarray(array)))
_HALVE = Operation("halve", lambda array: jnp.split(array, [len(array) // 2]))
_STACK = Operation("stack", lambda *rows: [jnp.stack(rows)])
_JOIN = Operation("join", lambda *halves: [jnp.concatenate(halves)])
