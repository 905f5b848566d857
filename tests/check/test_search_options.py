"""What a search varies beside the numbers, and the points at which it keeps quiet."""

import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.check.hunting import pace
from tests.check.rules import normal, with_rule
from tests.check.torch_rules import as_dense, leaf, rule, torch


def found(f, *args, budget=2, **options):
    """What is special about a failing point, whose line must fail too."""
    report = jn.search(f, *args, budget=budget, raises=False, **options)
    assert report.verdict != "inconclusive"
    if report.line:
        names = {"jax": jax, "jn": jn, "jnp": jnp, "np": np, "torch": torch}
        with pytest.raises(jn.GradientError):
            eval(report.line, names | {"f": f, "Rule": getattr(f, "__self__", None)})
    return report.found.removeprefix("the gradient is wrong ")


@pytest.mark.parametrize(
    ("read", "words"),
    [
        (as_dense, "stored with its last two axes swapped"),
        (lambda x: as_dense(x if x.stride(-1) == 1 else x.contiguous()), "a chunk"),
        (lambda x: as_dense(x if 0 in x.stride() else x.contiguous()), "expanded"),
    ],
)
def test_layouts(read, words):
    f = rule(lambda ctx, x: x.sin(), lambda ctx, dy: dy * read(*ctx.saved_tensors).cos())
    assert words in found(f, leaf(3, 4))


def test_one_tensor_twice():
    def forward(ctx, a, b):
        ctx.weight = float(a is not b)
        return a + b

    f = rule(forward, lambda ctx, dy: (dy, ctx.weight * dy))
    assert found(f, leaf(3), leaf(3, seed=1)).endswith("are one tensor")


@pytest.mark.parametrize(("option", "words"), [(True, "False"), (3, "0"), (0.5, "0")])
def test_a_flag_and_an_option_of_zero(option, words):
    def forward(ctx, x, scale):
        ctx.scale = scale or 1
        return x * scale

    f = rule(forward, lambda ctx, dy: (dy * ctx.scale, None))
    assert found(f, leaf(3), option) == f"when args[1] is {words}"


@pytest.mark.parametrize("bug", [True, False])
@pytest.mark.parametrize("groups", [(2, 3, 2), (0, 2, 5, 7)])
def test_an_empty_group_and_no_groups_that_miss_their_rows(groups, bug):
    def sizes_of(groups):
        return (groups.diff() if len(groups) == 4 else groups).tolist()

    def forward(ctx, x, groups):
        sizes = sizes_of(groups)
        return torch.stack([part.sum() for part in x[: sum(sizes)].split(sizes)])

    def backward(ctx, dy):
        x, groups = ctx.saved_tensors
        sizes = sizes_of(groups)
        assert sum(sizes) <= len(x)
        dx = dy.repeat_interleave(torch.tensor([max(n, bug) for n in sizes]))
        return torch.cat([dx, 0 * x])[: len(x)], None

    assert bool(found(rule(forward, backward), leaf(7), torch.tensor(groups), budget=16)) is bug


@pytest.mark.parametrize("fault", ["jvp", "vmap", ""])
def test_the_other_rules_of_a_function(fault):
    class Rule(torch.autograd.Function):
        forward = staticmethod(lambda x: 2 * x)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, dy: 2 * dy)
        jvp = staticmethod(lambda ctx, dx: (2 + (fault == "jvp")) * dx)

        @staticmethod
        def vmap(info, axes, x):
            return 2 * (x + (x - x.detach()) * (fault == "vmap")), axes[0]

    words = {"jvp": "only under forward mode", "vmap": "only under vmap", "": ""}
    assert found(Rule.apply, leaf(3)) == words[fault]


def test_a_rare_race_and_a_batch_of_cotangents():
    calls = iter(range(1, 10**6))
    racy = rule(lambda ctx, x: 1 * x, lambda ctx, dy: dy * (next(calls) != 250))
    assert jn.search(racy, leaf(40, 8), raises=False).rows[0].use == "repeats"

    def backward(ctx, dy):
        is_batched = torch._C._functorch.is_legacy_batchedtensor(dy)
        return dy * (1 + is_batched)

    report = jn.search(rule(lambda ctx, x: 1 * x, backward), leaf(3), budget=2, raises=False)
    assert report.rows[0].use == "batched_dy"

    f = rule(lambda ctx, x: 1 * x, backward)
    report = jn.search(
        lambda a, b: a.detach() + a + f(b), leaf(3), leaf(3, seed=1), inexact=["a"], raises=False
    )
    assert [row.use for row in report.rows if row.fails] == ["batched_dy"]


def test_memory_that_is_never_written_at_another_point():
    def backward(ctx, dy):
        dx, nonzero = torch.empty_like(dy), ctx.saved_tensors[0] != 0
        dx[nonzero] = 2 * (dy * ctx.saved_tensors[0])[nonzero]
        return dx

    assert found(rule(lambda ctx, x: x * x, backward), leaf(5)).endswith("= 0")


def test_a_size_of_one_comes_with_a_word_on_the_ordinary_sizes():
    at_zero = with_rule(jnp.sin, lambda g, x: (g * jnp.cos(x) * (x != 0),))
    assert "ordinary sizes fail too" in jn.search(at_zero, normal(4), raises=False).table()
    alone = rule(lambda ctx, x: 1 * x, lambda ctx, dy: dy * (len(dy) > 1))
    assert "ordinary sizes pass" in jn.search(alone, leaf(4), raises=False).table()


def test_axes_that_the_function_takes_unequal_only_by_accident():
    def forward(ctx, a, b):
        return torch.cat([a, 0 * b[len(a) :]]) * b

    def backward(ctx, dy):
        a, b = ctx.saved_tensors
        return (dy * b).sum_to_size(a.shape), (dy * a).sum_to_size(b.shape)

    def f(a, b):
        assert len(a) in (1, len(b))
        return rule(forward, backward)(a, b)

    assert not found(f, leaf(4), leaf(4, seed=1), budget=96)


def under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return (x @ x.T).tanh().float()


@pytest.mark.ci
@pytest.mark.parametrize(
    "f",
    [
        torch.nn.functional.normalize,
        lambda x: x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt(),
        lambda x: torch.linalg.solve(x @ x.T + torch.eye(len(x), dtype=x.dtype), x),
        under_autocast,
    ],
)
def test_sound_code_is_not_convicted_where_its_dtype_fails(f):
    assert not found(f, leaf(3, 4), budget=160)


def test_a_triton_kernel_is_searched_by_the_clock_unless_there_is_a_budget(monkeypatch):
    triton = types.ModuleType("triton.runtime")
    exec("def launch(x): return x.sin()", vars(triton))
    monkeypatch.setattr(sys.modules["jaxnet.check.search"], "SECONDS", 0)
    assert pace.SECONDS < 10
    assert "had points left" in jn.search(triton.launch, leaf(3)).table()
    assert not jn.search(triton.launch, leaf(3), budget=20).notes


def test_an_offset_is_found_and_written_down():
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        return dy * x.as_strided(x.shape, x.stride(), 0).cos()

    assert "chunk" in found(rule(lambda ctx, x: x.sin(), backward), leaf(3, 4))


@pytest.mark.ci
def test_equal_axes_of_tensors_are_never_parted():
    def trusting(q, k, v):
        if k.shape[1:] != v.shape[1:] and k.ndim == v.ndim:
            pytest.fail("a compiled kernel would have written out of bounds")
        return (q @ k.mT).softmax(-1) @ v

    assert not found(trusting, *(leaf(2, 3, 4, seed=i) for i in range(3)), budget=48)


def test_half_precision_is_not_convicted_at_values_that_it_cannot_hold():
    assert not found(lambda x: x.logsumexp(-1), leaf(3, 4, dtype=torch.bfloat16), budget=15)
