"""The cotangents that a rule is tried with: the kinds that programs really send."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jax.tree_util import keystr

from jaxnet.check.access.compiled import Program
from jaxnet.check.access.layout import Layout, Vector, largest_finite, rms
from jaxnet.check.access.point import Point
from jaxnet.core.trees import float_info

LOSS_SCALE = 2.0**16
"""The factor that loss scaling starts from. A power of two changes no rounding."""

TINY = 2.0**-40
"""The factor for a tiny cotangent, as it comes out of a long chain of saturated layers."""

HEADROOM = 16
"""How far a scaled cotangent and its gradient keep from either end of their dtype's range."""


class Cotangent(NamedTuple):
    """A cotangent for which the true gradient is measured."""

    name: str
    values: Vector


class Variant(NamedTuple):
    """A cotangent written as Σ weight · part. A linear rule gives the same for the two."""

    name: str
    terms: list[tuple[float, Vector]]
    rule: Program | None = None  # if the same numbers are handed over in another way


def mixed(point: Point, rng: np.random.Generator) -> Cotangent:
    """Random signs and sizes, none near 0. A lone number gets +1, as from `jax.grad`."""
    if len(point.y) == 1:
        return sendable("+1", point, np.ones(1))
    signs = rng.permuted(np.resize([-1, 1], len(point.y)))
    return sendable("mixed signs", point, signs * rng.uniform(0.5, 1.5, len(point.y)))


def others(point: Point, first: Cotangent) -> Iterator[Cotangent]:
    """Cotangents that bring out what a random one dilutes: sums, projections, small outputs."""
    if len(point.y) == 1:
        return
    yield sendable("+1 everywhere", point, np.ones(len(point.y)))
    along, leaves = np.zeros(len(point.y)), point.compiled.outputs.leaves
    for leaf in leaves:
        along[leaf.span] = point.y[leaf.span] / (largest_finite(point.y[leaf.span]) or 1)
    yield sendable("along the output", point, along)
    for leaf in leaves if len(leaves) > 1 else ():
        alone = np.zeros(len(point.y))
        alone[leaf.span] = first.values[leaf.span]
        yield Cotangent(f"output{keystr(leaf.path)} alone", alone)


def variants(
    point: Point, gradient: Vector, rng: np.random.Generator, scaled: bool
) -> Iterator[Variant]:
    """The point's cotangent negated, split by zeros, and scaled within the dtypes' range."""
    cotangent, layouts = point.cotangent, (point.compiled.inputs, point.compiled.outputs)
    yield Variant("negated", [(-1, -cotangent)])
    for name, rule in point.compiled.handovers.items():
        yield Variant(name, [(1, cotangent)], rule)
    kept = rng.permuted(np.resize([0, 1], len(cotangent)))
    yield Variant("with zeros", [(1, cotangent * kept), (1, cotangent * (1 - kept))])

    lowest, highest = 0.0, np.inf
    for layout, vector in zip(layouts, (np.nan_to_num(gradient), cotangent), strict=True):
        for least, most in _room(layout, vector):
            lowest, highest = max(lowest, least), min(highest, most)
    large = 2 ** np.floor(np.log2(min(LOSS_SCALE, highest)))
    small = 2 ** np.ceil(np.log2(max(TINY, lowest)))
    for factor in [large] * bool(scaled and large > 1) + [small] * bool(scaled and small < 1):
        yield Variant(f"times 2^{np.log2(factor):.0f}", [(1 / factor, factor * cotangent)])


def sendable(name: str, point: Point, values: Vector) -> Cotangent:
    """A cotangent in the output's dtypes. Infinite outputs, such as masked logits, get 0."""
    values = np.where(np.isfinite(point.y), values, 0)
    return Cotangent(name, point.compiled.outputs.rounded(values).astype(np.float64))


def _room(layout: Layout, vector: Vector) -> Iterator[tuple[float, float]]:
    """The least and the greatest factor that each leaf bears."""
    for leaf in layout.leaves:
        if (part := vector[leaf.span]).any():
            info = float_info(leaf.dtype)
            least = HEADROOM * float(info.tiny) / rms(part)
            yield least, float(info.max) / HEADROOM / largest_finite(part)
