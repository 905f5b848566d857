import math
from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy import stats

from jaxnet.train.data import shuffle
from jaxnet.train.data.shuffle import shuffled, striped_order
from tests.train.problems import line_run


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


@pytest.mark.parametrize("count", [1000, 2624, 60_001])
def test_a_striped_order_holds_each_example_once(count, monkeypatch):
    monkeypatch.setattr(shuffle, "PLACES_AT_ONCE", 300)
    order = np.concatenate(list(striped_order(line_run(), count, 64, 2624)))
    assert (np.sort(order) == np.arange(count)).all()


@pytest.mark.slow
def test_a_striped_order_mixes_sorted_classes_anew_in_each_epoch():
    first, second = (
        np.concatenate(list(striped_order(replace(line_run(), epoch=epoch), 64_000, 64, 2624)))
        for epoch in (0, 1)
    )
    share = (first < 32_000).reshape(-1, 64).mean(1)
    assert share.var() < 1.5 * 0.25 / 64  # a full shuffle gives 0.25 / 64
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.05
