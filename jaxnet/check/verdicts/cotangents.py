"""The cotangents that a rule is tried with: the kinds that programs really send."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import keystr

from jaxnet.check.access.adapters import Adapter, Array, Arrays
from jaxnet.check.access.site import Site
from jaxnet.check.access.sizes import Size, size, times
from jaxnet.check.verdicts import solvers
from jaxnet.core.trees import float_info

LOSS_SCALE = 2.0**16
"""The factor that loss scaling starts from. A power of two changes no rounding."""

TINY = 2.0**-40
"""The factor for a tiny cotangent, as it comes out of a long chain of saturated layers."""

TINY_UNSEEN = 2.0**-30
"""The same for a rule without a trace. It may hide a solver, which takes 1e-10 or less for 0."""

HEADROOM = 16
"""How far a scaled cotangent and its gradient keep from either end of their dtype's range."""


class Cotangent(NamedTuple):
    """A cotangent for which the true gradient is measured.

    If it is `coherent`, its signs are not random, and the terms of a gradient may all cancel.
    """

    name: str
    values: Arrays
    coherent: bool = False


class Variant(NamedTuple):
    """A cotangent written as Σ weight · part. A linear rule gives the same for the two."""

    name: str
    terms: list[tuple[float, Any]]

    @property
    def weight(self) -> float:
        """The largest of the weights."""
        return max(abs(weight) for weight, _ in self.terms)


class Plan(NamedTuple):
    """The cotangent under which a rule must be shown right, and all that it is tried with."""

    main: Cotangent
    tried: list[Cotangent]


def plan(site: Site, received: Arrays | None, rng: np.random.Generator) -> Plan:
    """The cotangents for a check. `received` is one that the rule really gets."""
    main = _mixed(site, rng)
    tried = [main, *_others(site, main)]
    if received is None or not size(site.on, received).peak:
        return Plan(main, tried)
    real = _sendable("as received", site, received, coherent=True)
    # A solver may rely on what its program sends, as for a singular system.
    return (
        Plan(real, [real]) if solvers.solves_adjoint(site.compiled) else Plan(main, [real, *tried])
    )


def variants(
    site: Site, cotangent: Arrays, gradient: list[Size], rng: np.random.Generator
) -> Iterator[Variant]:
    """A cotangent negated, split by zeros, and scaled.

    It is scaled only as far as the dtypes hold it, and a `gradient` of these sizes.
    """
    on, compiled = site.on, site.compiled
    yield Variant("negated", [(-1, times(on, cotangent, -1.0))])
    pairs = list(zip(cotangent, on.signs(cotangent, rng), strict=True))
    halves = ([on.compute(_half, c, signs, side) for c, signs in pairs] for side in (1.0, -1.0))
    yield Variant("with zeros", [(1, half) for half in halves])
    if solvers.solves_adjoint(compiled):
        return  # its tolerance may be absolute, and out of reach at another scale

    lowest, highest = TINY if compiled.rule and compiled.rule.jaxpr else TINY_UNSEEN, LOSS_SCALE
    leaves = compiled.inputs.leaves + compiled.outputs.leaves
    for leaf, found in zip(leaves, gradient + [size(on, [c]) for c in cotangent], strict=True):
        if found.peak:
            info = float_info(leaf.dtype)
            lowest = max(lowest, HEADROOM * float(info.tiny) * leaf.size**0.5 / found.length)
            highest = min(highest, float(info.max) / HEADROOM / found.peak)
    large, small = float(np.floor(np.log2(highest))), float(np.ceil(np.log2(lowest)))
    for power in [large] * (large > 0) + [small] * (small < 0):
        yield Variant(f"times 2^{power:.0f}", [(2**-power, times(on, cotangent, 2**power))])


def _mixed(site: Site, rng: np.random.Generator) -> Cotangent:
    """Random signs and sizes, none near 0. A lone number gets +1, as from `jax.grad`."""
    on = site.on
    if site.compiled.outputs.size == 1:
        return _sendable("+1", site, [on.compute(_filled, y, 1.0) for y in site.y])
    drawn = zip(on.signs(site.y, rng), on.uniform(site.y, rng), strict=True)
    return _sendable("mixed signs", site, [on.compute(_about_one, *pair) for pair in drawn])


def _others(site: Site, first: Cotangent) -> Iterator[Cotangent]:
    """Cotangents that bring out what a random one dilutes: sums, projections, small outputs."""
    on, leaves = site.on, site.compiled.outputs.leaves
    if site.compiled.outputs.size == 1:
        return
    yield _sendable("+1 everywhere", site, [on.compute(_filled, y, 1.0) for y in site.y], True)
    along = [on.compute(_share, y, size(on, [y]).peak or 1.0) for y in site.y]
    yield _sendable("along the output", site, along, True)
    zeros = [on.compute(_filled, y, 0.0) for y in site.y] if len(leaves) > 1 else []
    for leaf in leaves if zeros else ():
        alone = [*zeros[: leaf.number], first.values[leaf.number], *zeros[leaf.number + 1 :]]
        yield Cotangent(f"output{keystr(leaf.path)} alone", alone)


def _sendable(name: str, site: Site, values: Arrays, coherent: bool = False) -> Cotangent:
    """A cotangent that the outputs' dtypes hold. Infinite outputs, such as masked logits, get 0."""
    pairs = zip(site.compiled.outputs.leaves, values, site.y, strict=True)
    held = [
        site.on.compute(_held, array, None if site.is_finite else y, dtype=leaf.real_dtype)
        for leaf, array, y in pairs
    ]
    return Cotangent(name, held, coherent)


def _held(on: Adapter, values: Array, y: Array | None, dtype: Any) -> Array:
    values = values if y is None else on.xp.where(on.xp.isfinite(y), values, 0.0)
    return on.rounded(values, dtype)


def _filled(on: Adapter, like: Array, value: Any) -> Array:
    return on.xp.zeros_like(on.working(like)) + value


def _about_one(on: Adapter, signs: Array, uniform: Array) -> Array:
    return signs * (1 + uniform / 2)


def _share(on: Adapter, array: Array, whole: Any) -> Array:
    return on.working(array) / whole


def _half(on: Adapter, values: Array, signs: Array, side: Any) -> Array:
    return values * (signs == side)
