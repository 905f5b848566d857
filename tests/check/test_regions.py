"""Where a fault lies: in a row's gradients, in words and on the map."""

import re

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import pyplot

import jaxnet as jn
from jaxnet.check.reports.regions import region_of
from tests.check.rules import normal, report, with_rule


def marked(shape, *indices):
    wrong = np.zeros(shape, bool)
    for index in indices:
        wrong[index] = True
    return wrong


def words(wrong, x=None):
    return region_of(wrong, np.ones_like(wrong), x, "x")


@pytest.mark.parametrize(
    ("wrong", "expected"),
    [
        (marked((4096, 8), np.s_[4080:]), "in rows 4080 to 4095"),
        (marked(100, np.s_[96:]), "at entries 96 to 99"),
        (marked((9, 9), np.s_[2:5, 7]), "in rows 2 to 4, and column 7"),
        (marked((20, 4), [1, 7, 12]), "in rows 1, 7 and 12"),
        (marked((4, 64), np.s_[:, 1::2]), "in columns 1, 3, 5 and so on to 63"),
        (marked((2, 4, 16, 8), np.s_[:, 2]), "at index 2 of axis 1"),
        (~marked((2, 8, 8, 3), np.s_[:, 1:-1, 1:-1]), "on the edge of axes 1 and 2"),
        (np.triu(np.ones((8, 8), bool), 1), "above the diagonal"),
        (np.arange(1000).reshape(10, 100) >= 850, "between the entries [8, 50] and [9, 99]"),
        (marked((500, 4), [3, 9, 50, 70, 99, 300]), "in 6 of the rows, such as 3, 9 and 50"),
    ],
)
def test_a_region_is_named(wrong, expected):
    assert words(wrong) == expected


def test_a_region_of_values_is_named():
    x = np.asarray(normal(8, 8))
    assert words(x < 0, x) == "where x is negative"
    assert words(abs(x) > 1, x) == f"where |x| is about {abs(x)[abs(x) > 1].min():.3g} or more"


def test_scattered_entries_have_no_region():
    rng = np.random.default_rng(0)
    found = [words(rng.random((12, 10)) < 0.3, rng.normal(size=(12, 10))) for _ in range(100)]
    assert set(found) == {""}


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.integers(0, 30), st.integers(8, 30), st.integers(0, 2**16))
def test_a_block_with_holes_is_named_by_its_ends(start, count, seed):
    wrong = marked((100, 16), np.s_[start : start + count])
    wrong &= np.random.default_rng(seed).random(wrong.shape) < 0.8
    assert words(wrong) == f"in rows {start} to {start + count - 1}"


def halved(index):
    """y = 3x, so that the true gradient is twice the rule's at these entries, and else the same."""
    return with_rule(lambda x: 3 * x, lambda g, x: ((3 * g).at[index].multiply(0.5),))


@pytest.mark.parametrize(
    ("shape", "index", "dtype"),
    [
        ((), (), jnp.float32),
        ((5,), 3, jnp.bfloat16),
        ((3, 2), 1, jnp.complex64),
        ((2, 1, 3, 2, 4), (1, 0, 2), jnp.float32),
        ((4096, 64), np.s_[4080:], jnp.float32),
    ],
)
def test_the_gradients_and_the_map_at_any_size_and_rank(shape, index, dtype):
    found = report(halved(index), normal(*shape, dtype=dtype))
    hand, true = found.rows[0].gradients
    wrong = marked(shape, index)
    np.testing.assert_allclose(hand, np.where(wrong, true / 2, true), rtol=0.01)
    assert hand.shape == shape
    assert (abs(true) > 1).all()

    (panel,) = (figure := found.plot()).axes
    cells = panel.images[0].get_array()
    figure.canvas.draw()
    pyplot.close(figure)
    if cells.size == wrong.size:
        assert np.count_nonzero(cells) == wrong.sum()
    else:
        assert np.flatnonzero(cells.any(1)).tolist() == [len(cells) - 1]
        assert "rows 4080 to 4095" in " ".join(str(found).split())


def test_a_complex_gradient_is_in_the_users_convention():
    def f(z):
        return (z * (1 + 2j)).real.sum()

    found = jn.check_rule(f, lambda dy, z: 0 * z, np.array([1j]), raises=False)
    assert found.rows[0].gradients[1] == pytest.approx([1 + 2j])
    torch = pytest.importorskip("torch")
    found = jn.check_rule(f, lambda dy, z: 0 * z, torch.tensor([1j]), raises=False)
    assert found.rows[0].gradients[1] == pytest.approx([1 - 2j], rel=1e-3)


def test_without_autodiff_some_entries_are_measured_and_the_edges_found(monkeypatch):
    monkeypatch.setattr("jaxnet.check.reports.survey.SECONDS", 60)
    x, factors = np.asarray(normal(200, 30), float), np.where(np.arange(200) < 190, 1, 0.5)[:, None]
    found = jn.check_rule(
        lambda x: 3 * np.array(x), lambda dy, x: 3 * dy * factors, x, raises=False
    )
    hand, true = found.rows[0].gradients
    known = ~np.isnan(true)
    assert known.sum() == 256
    np.testing.assert_allclose((hand / factors)[known], true[known], rtol=1e-6)
    assert re.search(
        r"measured \(of 6,000\) are wrong, all in rows 190 to 199", " ".join(str(found).split())
    )


def test_an_overflow_is_shown_as_the_user_gets_it():
    f = with_rule(lambda x: jnp.logaddexp(x, 0), lambda g, x: (g * jnp.exp(x) / (1 + jnp.exp(x)),))
    found = report(f, jnp.float32([100, 1, 110, 2]))
    assert np.isnan(found.rows[0].gradients[0]).tolist() == [True, False, True, False]
    assert "2 of the 4 entries are wrong" in str(found)


def test_the_entry_that_is_shown_is_the_worst():
    x, errors = np.ones(100), np.geomspace(0.01, 10, 100)
    for seed in range(3):
        (row,) = jn.check_rule(
            np.exp, lambda dy, x: dy * (np.e + errors), x, seed=seed, raises=False
        ).rows
        gaps = abs(np.subtract(*row.gradients))
        assert abs(row.hand - row.numeric) == pytest.approx(gaps[row.index], rel=1e-3)
        assert gaps[row.index] >= np.nanmax(gaps) / 1.02


@pytest.mark.ci
def test_small_entries_that_are_wrong_too_make_no_region():
    f = with_rule(lambda x: x**3, lambda g, x: (2 * g * x * x,))
    assert ", all " not in " ".join(str(report(f, normal(512, 256, dtype=jnp.bfloat16))).split())


def test_an_error_that_lies_nowhere_in_particular_is_given_as_a_share():
    f = with_rule(jnp.sin, lambda g, x: (g * jnp.cos(x),))
    found = report(f, normal(64, dtype=jnp.bfloat16), rtol=1e-4)
    hand, true = found.rows[0].gradients
    share = np.linalg.norm(hand - true) / np.linalg.norm(true)
    assert f"spread over the entries, and is {100 * share:.2g}%" in str(found)


def test_rows_without_a_fault_have_gradients_but_no_map():
    found = report(halved(0), normal(3), inexact=["args[0]"])
    hand, true = found.rows[0].gradients
    assert hand / true == pytest.approx([0.5, 1, 1])
    figure = found.plot()
    assert not figure.axes
    pyplot.close(figure)
    assert np.isinf(report(jnp.sqrt, jnp.zeros(2)).rows[0].gradients[0]).all()
