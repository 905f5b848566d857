"""From a function, its rule and a point to the rows of a report. Every check comes here."""

from collections.abc import Iterator
from dataclasses import replace

import jax
import numpy as np
from jax.tree_util import keystr

from jaxnet.check.access.compiled import Subject
from jaxnet.check.access.layout import Leaf, Vector
from jaxnet.check.access.point import Site, own_site, wide_site
from jaxnet.check.reports.hints import Evidence, hint
from jaxnet.check.reports.report import Row
from jaxnet.check.slopes.differences import length
from jaxnet.check.verdicts.judge import Finding, Judge
from jaxnet.check.verdicts.values import disagreement
from jaxnet.core.trees import Tree, is_traced


def check(
    name: str, subject: Subject, args: Tree, fixed: Tree, seed: int, batch_size: int | None = None
) -> list[Row]:
    """One row for each leaf of `args`, a tree of floats, or one that says why there are none."""
    if is_traced((args, fixed)):
        raise TypeError("a check needs values, but got tracers: call it outside jit, vmap and grad")
    if not any(np.size(leaf) for leaf in jax.tree.leaves(args)):
        return [Row("inconclusive", name, hint="there is nothing to check: no input is a float")]
    with np.errstate(all="ignore"):
        own = own_site(subject, args, fixed)
        if obstacle := _obstacle(own):
            return [Row("inconclusive", name, hint=obstacle)]
        sharp = wide_site(own, args) or own
        if row := disagreement(name, own, sharp):
            return [row]

        rng = np.random.default_rng(seed)
        rows: dict[int, Row] = {}
        for cotangent, other in zip(_cotangents(own, rng), _cotangents(own, rng), strict=True):
            here = own.weighted(cotangent)
            judge = Judge(here, here if sharp is own else sharp.weighted(cotangent), other, rng)
            for i, leaf in enumerate(own.machine.inputs.leaves):
                if len(leaf.entries) and (i not in rows or rows[i].verdict != "wrong"):
                    finding = judge.leaf(leaf)
                    # One output alone may barely depend on a leaf, so it can only convict.
                    if i not in rows or finding.verdict == "wrong":
                        rows[i] = _row(name, judge, leaf, finding, batch_size)
        return list(rows.values())


def _obstacle(own: Site) -> str:
    """Why no gradient can be judged here, if so."""
    if not len(own.y):
        return "there is nothing to check: no output is a float"
    if np.isnan(own.x).any():
        return "the input holds NaN. Check at a finite point"
    if np.isnan(own.y).any() or not np.isfinite(own.y).any():
        return "the function's value is NaN or infinite here. Check at a point inside its domain"
    if not all(np.array_equal(own.output(own.x), own.y) for _ in range(3)):
        return (
            "the function gives different values on each call. Fix its random key or seed, and "
            "choose deterministic kernels"
        )
    return ""


def _cotangents(own: Site, rng: np.random.Generator) -> Iterator[Vector]:
    """A random cotangent, then its part for each of a few outputs, lest one drown another.

    No entry is near 0, and the signs are mixed. A lone number is negative, since mistakes tend
    to be right for a positive one. Infinite outputs, such as masked logits, get 0.
    """
    outputs = own.machine.outputs
    signs = rng.choice([-1, 1], outputs.size)
    signs[0] = -1
    cotangent = signs * rng.uniform(0.5, 1.5, outputs.size) * np.isfinite(own.y)
    yield (cotangent := outputs.rounded(cotangent).astype(np.float64))
    for leaf in outputs.leaves if 1 < len(outputs.leaves) <= 4 else ():
        alone = np.zeros_like(cotangent)
        alone[leaf.span] = cotangent[leaf.span]
        yield alone


def _row(name: str, judge: Judge, leaf: Leaf, finding: Finding, batch_size: int | None) -> Row:
    entry, trial = finding.entry, finding.trial
    # For a scalar function, show its gradient itself.
    unit = float(judge.own.cotangent[0]) if len(judge.own.y) == 1 else 1.0
    claim = judge.gradients.own if finding.verdict == "ok" else finding.claim
    hand, true, words = claim.values[leaf.span], judge.autodiff[leaf.span], finding.reason
    coarser = max(0, claim.tolerance[entry] - finding.claim.tolerance[entry])
    row = Row(
        finding.verdict,
        name,
        leaf.path,
        keystr(leaf.path),
        index=leaf.index(entry),
        hand=float(claim.values[entry]) / unit + 0.0,
        autodiff=float(judge.autodiff[entry]) / unit + 0.0,
        numeric=trial.slope / unit + 0.0,
        bound=(trial.bound + trial.kink + coarser) / abs(unit),
        scale=float(np.abs(hand).max()) / abs(unit),
        resolution=finding.resolution / abs(unit) if finding.verdict == "ok" else np.nan,
        coverage=finding.coverage,
    )
    if finding.verdict == "wrong":
        evidence = Evidence(judge, leaf, finding)
        hand, true, words = evidence.hand, evidence.true, hint(evidence, batch_size)
    if not 0 < length(true) < np.inf:
        return replace(row, hint=words)
    cosine = float((hand / (length(hand) or 1)) @ (true / length(true)))
    return replace(row, hint=words, cosine=cosine, norm_ratio=length(hand) / length(true))
