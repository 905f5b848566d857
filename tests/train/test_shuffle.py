import math

import jax
import numpy as np
import pytest
from scipy import stats

from jaxnet.train.data.shuffle import shuffled


def orders(count, draws):
    keys = jax.random.split(jax.random.key(count), draws)
    return np.asarray(jax.jit(jax.vmap(lambda key: shuffled(key, count)))(keys))


@pytest.mark.parametrize("count", [2, 5])
def test_every_order_is_equally_likely(count):
    seen, counts = np.unique(orders(count, 24_000), axis=0, return_counts=True)
    assert (np.sort(seen) == np.arange(count)).all()
    assert len(seen) == math.factorial(count)
    assert stats.chisquare(counts).pvalue > 1e-3


def test_a_large_order_holds_each_example_once_and_parts_neighbours():
    (order,) = orders(count := 60_001, 1)
    assert (np.sort(order) == np.arange(count)).all()
    for lag in (1, 2, 64):
        assert stats.kstest((order[lag:] - order[:-lag]) % count / count, "uniform").pvalue > 1e-3
    assert abs(np.corrcoef(order, np.arange(count))[0, 1]) < 4 / count**0.5
