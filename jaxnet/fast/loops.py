"""The loop over small steps, unrolled on a GPU, where each turn of a loop has a fixed cost."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxnet.core.trees import Tree

STEPS_UNROLLED = 4
"""More gained nothing on an H100, and each one is compiled."""

MOST_NUMBERS, MOST_ARRAYS = 2**20, 32
"""The limits of a small step, in its parameters and its batch together."""


def scan_for_steps(params: Tree, batch: Tree) -> Callable[..., Any]:
    """The `scan` that suits steps on these parameters, and on batches of this shape."""
    sizes = [np.prod(np.shape(leaf)) for leaf in jax.tree.leaves((params, batch))]
    return (
        _unrolled_on_a_gpu if len(sizes) <= MOST_ARRAYS and sum(sizes) <= MOST_NUMBERS else lax.scan
    )


def _unrolled_on_a_gpu(step: Callable[..., Any], carry: Tree, starts: Array) -> Any:
    scan = partial(lax.scan, step)  # JAX traces one `step` once
    unrolled = partial(scan, unroll=STEPS_UNROLLED)
    return lax.platform_dependent(carry, starts, cuda=unrolled, default=scan)
