"""`audit` on PyTorch."""

import cProfile
import inspect
import sys

import pytest

import jaxnet as jn
from tests.check.torch_rules import Gain, as_dense, leaf, product, rule, torch

nn, checkpoint = torch.nn, pytest.importorskip("torch.utils.checkpoint").checkpoint


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor=2):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return x * x

    @staticmethod
    def backward(ctx, dy):
        return ctx.factor * ctx.saved_tensors[0] * dy, None


def blamed(f, *args, **options):
    found = jn.audit(f, *args, raises=False, **options)
    return [(row.rule.split()[0], row.verdict) for row in found.rows if row.fails]


def test_a_rule_is_named_with_its_place_and_its_operands():
    model = nn.Sequential(nn.Embedding(5, 4), Gain(product()))
    found = jn.audit(
        lambda t: Square.apply(model(t), 3).sum(), torch.tensor([[1, 2]]), raises=False
    )
    place = f"check/test_pytorch_audit.py:{inspect.getsourcelines(Square.backward)[1]}"
    assert [row.verdict for row in found.rows] == ["ok", "ok", "wrong"]
    assert (found.rows[2].rule, found.rows[2].leaf) == (f"Square at {place}", "x")
    assert "1.5 times" in found.rows[2].hint
    assert jn.audit(lambda x: Square.apply(x, 3), leaf(3), inexact=["Square"])


def test_only_rules_that_the_gradient_passes_through_count():
    def f(x):
        Square.apply(x, 3)
        return Square.apply(x, 2) + Square.apply(x.detach(), 3)

    assert jn.audit(f, leaf(3))
    assert "no hand-written rule" in jn.audit(nn.Linear(3, 2), leaf(3), raises=False).rows[0].hint
    found = jn.audit(lambda x: x + Square.apply(x.detach(), 2), leaf(3), raises=False)
    assert "no gradient passes" in found.rows[0].hint


def test_a_rule_is_checked_at_the_values_that_it_really_gets():
    def backward(ctx, dy):
        return dy * torch.where(ctx.saved_tensors[0] > 50, 2, 1)

    copy = rule(lambda ctx, x: 1 * x, backward)

    def loop(x, spike):
        return sum(copy(x + 100 * (step == spike)).sum() for step in range(40))

    assert "of 40 calls" in jn.audit(loop, leaf(2), -1).rows[0].hint
    assert blamed(loop, leaf(2), 17) == [("Rule", "wrong")]


def test_and_under_the_cotangent_and_in_the_layout():
    clipped = rule(lambda ctx, x: 1 * x, lambda ctx, dy: dy.clamp(-1e6, 1e6))
    assert not blamed(clipped, leaf(3))
    assert blamed(lambda x: 1e7 * clipped(x).sum(), leaf(3)) == [("Rule", "wrong")]
    dense = rule(lambda ctx, x: x.sin(), lambda ctx, dy: dy * as_dense(*ctx.saved_tensors).cos())
    assert not blamed(lambda x: dense(2 * x), leaf(3, 4))
    assert blamed(lambda x: dense((2 * x).chunk(2, 1)[1]), leaf(3, 4)) == [("Rule", "wrong")]
    assert blamed(lambda x: dense((2 * x).expand(2, 4)), leaf(4)) == [("Rule", "wrong")]


def test_a_kernel_that_writes_over_its_input_can_be_accepted():
    def forward(ctx, x):
        y, ctx.slope = x.sin(), x.data.cos_()
        return y

    f = rule(forward, lambda ctx, dy: dy * ctx.slope)
    assert blamed(lambda x: f(2 * x), leaf(3)) == [("Rule", "wrong")]
    assert jn.audit(f, leaf(3), skip=["inputs_unchanged"])


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("factor", [2, 3])
def test_rules_under_a_checkpoint(reentrant, factor):
    f = lambda x: checkpoint(lambda x: Square.apply(x.sin(), factor), x, use_reentrant=reentrant)  # noqa: E731
    assert blamed(f, leaf(3)) == [("Square", "wrong")] * (factor == 3)


def test_the_blame_falls_on_the_rule_inside():
    def backward(ctx, dy):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(Square.apply(x, 3), x, dy)

    outer = rule(lambda ctx, x: Square.apply(x, 3), backward, "Outer")
    assert blamed(outer, leaf(3)) == [("Square", "wrong"), ("Outer", "inconclusive")]


@pytest.mark.parametrize("factor", [1, 1.01])
def test_a_rule_may_rely_on_what_its_program_guarantees(factor):
    def backward(ctx, dy):  # right only for symmetric changes
        return factor * (dy + dy.T) / 2

    same = rule(lambda ctx, a: 1 * a, backward)
    assert bool(blamed(lambda a: same(a @ a.T), leaf(3, 3))) is (factor != 1)
    assert blamed(lambda a: same(a @ a), leaf(3, 3))


@pytest.mark.parametrize("factor", [2, 3])
def test_a_registered_operator(factor):
    name = f"jaxnet_tests::square{factor}"
    schema = "(Tensor x, *, float shift=0.) -> Tensor"
    square = torch.library.custom_op(
        name, lambda x, shift=0: x * x + shift, mutates_args=(), schema=schema
    )
    square.register_autograd(
        lambda ctx, dy: factor * dy * ctx.saved_tensors[0],
        setup_context=lambda ctx, inputs, keyword_only_inputs, output: ctx.save_for_backward(
            *inputs
        ),
    )
    plain = lambda x: square(x.sin(), shift=1.0)  # noqa: E731
    for f in plain, lambda x: checkpoint(plain, x, use_reentrant=True):
        (row,) = jn.audit(f, leaf(3), raises=False).rows
        assert row.rule.startswith(f"{name} at check/test_pytorch_audit.py:")
        assert row.verdict == ("ok" if factor == 2 else "wrong")


def test_a_call_is_made_again_under_its_autocast():
    def forward(ctx, x, w):
        assert torch.is_autocast_enabled("cpu")
        return x * w

    model = Gain(rule(forward, lambda ctx, dy: (dy * ctx.saved_tensors[1], None)))
    model.requires_grad_(False)
    assert jn.audit(torch.autocast("cpu")(model), leaf(3, 4))


def test_a_profiler_goes_on_afterwards():
    with cProfile.Profile():
        before = sys.getprofile()
        assert jn.audit(lambda x: Square.apply(x, 2), leaf(3))
        assert sys.getprofile() is before


def test_a_program_sets_no_limits_to_a_weight_or_to_what_is_zero_for_now():
    model = nn.Sequential(nn.Linear(4, 4), Gain(product(dw=2)))
    assert blamed(model, leaf(3, 4)) == [("Product", "wrong")]
    zeros, wrong = torch.zeros(4, requires_grad=True), product(dw=2)
    assert blamed(lambda x: wrong(2 * x, 2 * zeros), leaf(3, 4)) == [("Product", "wrong")]


def test_a_rule_need_not_serve_frozen_weights_that_its_caller_leaves_out():
    layer = nn.Linear(3, 3)

    def backward(ctx, dy):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(layer(x), [x, *layer.parameters()], dy)

    adjoint = rule(lambda ctx, x, *weights: layer(x), backward)
    found = jn.audit(lambda x: adjoint(x, *layer.parameters()), leaf(2, 3))
    assert [row.leaf for row in found.rows] == ["args[0]", "weight", "bias"]


@pytest.mark.parametrize(("second", "verdict"), [(0.5, "inconclusive"), (1, "wrong")])
def test_calls_that_are_right_only_together_are_not_called_wrong(second, verdict):
    scaled = rule(
        lambda ctx, x, k: (setattr(ctx, "k", k), 1 * x)[1], lambda ctx, dy: (ctx.k * dy, None)
    )
    assert (
        jn.audit(lambda x: scaled(scaled(x, 2), second), leaf(3), raises=False).verdict == verdict
    )


@pytest.mark.parametrize("operand", [lambda w: w + (w.sign() - w).detach(), lambda w: 1e-7 * w])
def test_an_operand_that_hardly_moves_is_not_excused(operand):
    wrong = product(dw=2)
    assert blamed(lambda x, w: wrong(2 * x, operand(w)), leaf(3, 4), leaf(4)) == [
        ("Product", "wrong")
    ]


def test_a_rule_that_works_in_place_on_a_view():
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(3)

    def f(x):
        rule(forward, lambda ctx, dy: 6 * dy)((y := 1 * x)[:2])
        return y

    assert blamed(f, leaf(3)) == [("Rule", "wrong")]


@pytest.mark.parametrize("bug", [True, False])
def test_a_program_that_differentiates_the_rule_again(bug):
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        return dy * (x.detach() if bug else x).cos()

    sine = rule(lambda ctx, x: x.sin(), backward)

    def penalty(x):
        y = sine(x).square().sum()
        return y + torch.autograd.grad(y, x, create_graph=True)[0].square().sum()

    assert blamed(penalty, leaf(3)) == [("Rule", "wrong")] * bug


def test_calls_with_other_options_are_not_sampled_together():
    f = lambda x: sum(Square.apply(x, 2.0 + (i == 6)) for i in range(20))  # noqa: E731
    assert blamed(f, leaf(2)) == [("Square", "wrong")]


def test_a_rule_under_vmap_is_listed():
    class Double(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: 2 * x)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, dy: 3 * dy)

    assert ("Double", "inconclusive") in blamed(torch.vmap(Double.apply), leaf(2, 3))
