"""A program run one operation at a time, forwards and then backwards, with every value kept."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import primitives as p

from jaxnet.check.attempts import Refusal, optional
from jaxnet.check.programs import jaxprs
from jaxnet.check.programs.operations import Operation, on_shards, operation_of, plain, pull, push
from jaxnet.check.programs.running import fresh_jaxpr
from jaxnet.core.programs.names import argument_names, input_names
from jaxnet.core.programs.parts import scan_of, shards_of, while_of
from jaxnet.core.programs.primitives import Equation, Jaxpr, Trait, has, is_ref, programs_of
from jaxnet.core.programs.walk import interpret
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
    """The call stack down to an equation, the loop indices, and the `shard_map` around it."""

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


def jaxpr_of_call(
    f: Callable[..., Tree], args: tuple[Tree, ...]
) -> tuple[Jaxpr, list[tuple[str, Any]]]:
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

        return fresh_jaxpr(flat, taken)[0], [(labels[i], array) for i, array in taken.items()]

    # A fault that has nothing to do with these floats raises again from the last trace.
    with suppress(Refusal):
        return traced(floats)
    allowed: list[int] = []
    for i in floats:
        with suppress(Refusal):
            traced([*allowed, i])
            allowed.append(i)
    return traced(allowed)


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
        outer = place or Place()
        for operand, name in zip(operands, input_names(jaxpr), strict=False):
            if isinstance(operand, Value):
                operand.name = operand.name or name

        def step(equation: Equation, operands: list[Any]) -> list[Any]:
            return self._equation(
                equation, operands, outer._replace(calls=(*outer.calls, equation))
            )

        return interpret(jaxpr, operands, step, partial(_constant, outer))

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
                gradients = None
                with optional("reverse mode for some operations"):
                    gradients = pull(step.operation, step.arrays, live, received)
                if not gradients:  # what lies before still counts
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
            values = list(map(Value, operation(*arrays)))
        elif pushed := self._pushed(
            operation, arrays, tangents, bool(jaxprs.rules_in(place.calls[-1:]))
        ):
            results, moved = pushed
            if jaxprs.is_rule(place.calls[-1]):
                moved = combine(moved, self._dropped(operation, arrays, tangents, results, moved))
            values = list(map(Value, results, moved))
        else:  # JAX takes every float from a custom_vjp to be live. Its function shows what moves.
            if not (pushed := self._pushed(plain(operation), arrays, tangents)):
                results = operation(*arrays)
                pushed = results, list(map(self.noise, results))
            values = list(map(Value, pushed[0], combine(pushed[1], _zeros(pushed[0]))))
        self.steps.append(Step(operation, operands, values, place))
        return values

    def _dropped(
        self, rule: Operation, arrays: list[Any], tangents: list[Any], results: Any, moved: Any
    ) -> list[Any]:
        """Zeros for the results of a rule that may move, though it gave them no tangent.

        A rule must not take them off the gradient's path, where nothing would check its claim.
        """
        zeros = _zeros(results)
        if all(m is None for m in moved):
            return zeros
        is_in_doubt = any(m is None and z is not None for m, z in zip(moved, zeros, strict=True))
        if is_in_doubt and (pushed := self._pushed(plain(rule), arrays, tangents)):
            return [None if true is None else z for true, z in zip(pushed[1], zeros, strict=True)]
        return zeros

    def _pushed(
        self,
        operation: Operation,
        arrays: list[Any],
        tangents: list[Any],
        is_expected: bool = False,
    ) -> Any:
        """What `push` gives, or None. A custom_vjp `is_expected` to have no forward mode."""
        if operation not in self._without_jvp:
            with suppress(Refusal) if is_expected else optional("forward mode for some operations"):
                return push(operation, arrays, tangents)
            self._without_jvp.add(operation)
        return None

    def _equation(self, equation: Equation, operands: list[Any], place: Place) -> list[Any]:
        values = [item.contents if isinstance(item, _Ref) else item for item in operands]
        self.entered.setdefault(equation, False)
        if has(equation, Trait.MAKES_REF | Trait.FREEZES_REF):
            return [_Ref(values[0])] if has(equation, Trait.MAKES_REF) else values
        loops = {p.cond_p: self._cond, p.while_p: self._while, p.scan_p: self._scan}
        walk = self._shard_map if has(equation, Trait.SHARD_MAP) else loops.get(equation.primitive)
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
        return self.run(programs_of(equation)[branch], operands[1:], place)

    def _while(self, equation: Equation, operands: list[Any], place: Place) -> list[Any]:
        loop = while_of(equation)
        carry, count = operands[loop.carry], 0
        while True:
            (going,) = self.run(loop.test, operands[loop.test_constants] + carry, place.at(count))
            if not np.any(going.array):
                return carry
            new = self.run(loop.body, operands[loop.body_constants] + carry, place.at(count))
            if not np.all(going.array):  # Under vmap, each member stops in its own time.
                if place.shard_map:
                    raise NotImplementedError("the shards stop at different times")
                pairs = zip(new, carry, strict=True)
                new = [self._step(_SELECT, [going, *pair], place)[0] for pair in pairs]
            carry, count = new, count + 1

    def _scan(self, equation: Equation, operands: list[Any], place: Place) -> list[Any]:
        body, order, fixed, carried = scan_of(equation)
        if not order:
            raise NotImplementedError("the loop is empty")
        carry = operands[fixed : fixed + carried]
        columns = [self._unstack(value, place) for value in operands[fixed + carried :]]
        rows: list[Any] = [None] * len(order)
        for i in order:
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
        body, *_, in_specs, out_specs = shards_of(equation)
        if place.shard_map or any(isinstance(item, _Ref) for item in operands):
            raise NotImplementedError("the shard_map is inside another, or takes a ref")
        entry = on_shards(equation, _PASS, in_specs, body.invars)
        shards = self._step(entry, operands, place)
        shards = self.run(body, shards, place._replace(shard_map=equation))
        return self._step(on_shards(equation, _PASS, body.outvars, out_specs), shards, place)


def _constant(place: Place, array: Any, aval: Any) -> Any:
    if is_ref(aval):
        return _Ref(Value(array[...]))
    if place.shard_map is None:
        return Value(array)
    shards = shards_of(place.shard_map)
    sizes = [shards.mesh.shape[axis] for axis in shards.axes]
    return Value(jnp.stack([array] * (1 if shards.is_typed else int(np.prod(sizes))), -1))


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
