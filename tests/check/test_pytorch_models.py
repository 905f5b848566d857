"""Whole PyTorch models: their weights, their recomputation, and what a check leaves behind."""

import copy
import dataclasses
import types
from functools import partial

import jax
import jax.numpy as jnp
import pytest

import jaxnet as jn
from tests.check.rules import normal, report, with_rule
from tests.check.torch_rules import Gain, leaf, product, rule, torch, verdicts

nn, checkpoint = torch.nn, pytest.importorskip("torch.utils.checkpoint").checkpoint


def network(**factors):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(5, 4), Gain(product(**factors)), nn.Tanh())


TOKENS = torch.tensor([[0, 3, 3], [1, 2, 4]])


@pytest.mark.parametrize("check", [jn.check_vjp, partial(jn.search, budget=8)])
def test_every_weight_gets_a_row_though_the_input_is_tokens(check):
    assert verdicts(check(network(dw=2), TOKENS, raises=False)) == {
        "0.weight": "ok",
        "1.weight": "wrong",
    }
    assert check(network(), TOKENS)


def test_weights_are_found_behind_a_closure_a_method_and_an_argument():
    model, other, bias = network(dw=2), Gain(product()), leaf(4)
    names = {"0.weight": "ok", "1.weight": "wrong"}
    assert verdicts(report(lambda t: model(t).sum(), TOKENS)) == names
    assert verdicts(report(lambda: model[1](model[0](TOKENS)))) == names
    assert verdicts(report(model.forward, TOKENS)) == names
    assert verdicts(report(lambda m, t: m(t), model, TOKENS)) == names
    assert list(verdicts(report(lambda t: other(model(t)) + bias, TOKENS))) == [
        *("model.0.weight", "model.1.weight", "other.weight", "bias")
    ]
    assert report(model, TOKENS, inexact=["1.weight"])
    model[1].requires_grad_(False)
    assert verdicts(report(model, TOKENS)) == {"0.weight": "ok"}


def test_a_rule_sees_the_needs_that_it_has_in_training():
    def backward(ctx, dy):
        x, w = ctx.saved_tensors
        return dy * w * (1 + ctx.needs_input_grad[1]), (dy * x).sum(0)

    assert (
        verdicts(report(Gain(rule(lambda ctx, x, w: x * w, backward)), leaf(3, 4)))["x"] == "wrong"
    )


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("dw", [1, 2])
def test_recomputation(reentrant, dw):
    block, bias = nn.Sequential(Gain(product(dw=dw)), nn.Dropout(0.3), nn.Tanh()), leaf(4)
    found = report(
        lambda x: checkpoint(lambda x: block(x + bias), x, use_reentrant=reentrant), leaf(6, 4)
    )
    assert verdicts(found) == {"x": "ok", "bias": "ok", "0.weight": "ok" if dw == 1 else "wrong"}
    assert bias.grad is None


@pytest.mark.parametrize("factor", [1, 2])
def test_a_rule_may_write_grad_itself(factor):
    layer = nn.Linear(3, 3)

    def backward(ctx, dy):
        with torch.enable_grad():
            layer(x := ctx.saved_tensors[0].detach().requires_grad_()).backward(dy)
        if layer.bias.requires_grad:
            layer.bias.grad += (factor - 1) * dy.sum(0)
        return x.grad

    f = rule(lambda ctx, x: layer(x), backward)
    by_name = lambda p, x: torch.func.functional_call(Wrapper(f, layer), p, (x,))  # noqa: E731
    for found in (
        report(f, leaf(2, 3)),
        report(by_name, dict(Wrapper(f, layer).named_parameters()), leaf(2, 3)),
    ):
        assert [row.verdict for row in found.rows].count("wrong") == factor - 1
        assert bool(found) is (factor == 1)


class Wrapper(nn.Module):
    def __init__(self, f, layer):
        super().__init__()
        self.f, self.layer = f, layer

    def forward(self, x):
        return self.f(x)


def test_dropout_is_held_fixed_and_the_report_says_so():
    found = jn.check_vjp(nn.Dropout(0.5), leaf(5, 4))
    assert "random state was held fixed" in found.table()
    assert not jn.check_vjp(nn.Tanh(), leaf(3)).notes
    noisy = lambda x: x * torch.rand_like(x)  # noqa: E731
    assert jn.check_vjp(noisy, leaf(5), reference=noisy)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gain, self.calls = nn.BatchNorm1d(4), Gain(product()), 0
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        self.calls, self.mean = self.calls + 1, x.detach().mean(0)
        return nn.functional.dropout(self.gain(self.norm(x)))


@pytest.mark.parametrize(
    "check", [jn.check_vjp, jn.audit, jn.check_finite, partial(jn.search, budget=4)]
)
@pytest.mark.ci
def test_a_check_leaves_everything_as_it_found_it(check):
    model, x = Counting(), leaf(6, 4)
    model.gain.weight.grad = grad = torch.ones(4)
    pending = model.gain(x).sum()
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    places = [p.data_ptr() for p in model.parameters()]
    assert check(lambda x: model(x), x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert places == [p.data_ptr() for p in model.parameters()]
    assert (model.calls, x.grad, model.norm.weight.grad) == (0, None, None)
    assert model.gain.weight.grad is grad
    assert torch.equal(random, torch.get_rng_state())
    pending.backward()
    torch.testing.assert_close(grad, 1 + x.detach().sum(0))


def test_also_when_the_model_raises():
    model = Counting()
    with pytest.raises(ZeroDivisionError):
        jn.check_vjp(lambda x: (model(x), 1 / 0), leaf(6, 4))
    assert (model.calls, model.norm.num_batches_tracked) == (0, 0)


def test_a_graph_that_the_user_made_before_is_not_entered():
    encoder = nn.Linear(4, 4)
    hidden = encoder(leaf(4, seed=1)).tanh()
    assert verdicts(report(lambda x: x * hidden, leaf(4))) == {"x": "ok"}
    found = report(lambda x: encoder(x) * hidden, leaf(4))
    assert verdicts(found) == {"x": "ok"}
    assert [cause.partition(":")[0] for cause in found.skipped][:2] == ["weight", "bias"]
    assert encoder.weight.grad is None
    assert jn.check_finite(lambda: (0 * hidden).sqrt(), raises=False).verdict == "inconclusive"
    hidden.sum().backward()


@pytest.mark.parametrize("dw", [1, 2])
def test_a_reference_may_share_the_weights_hold_copies_or_have_none(dw):
    model, constant = Gain(product(dw=dw)), leaf(4, seed=5).detach()
    for reference in Gain(torch.mul), lambda x: x * model.weight, lambda x: x * constant:
        found = report(model, leaf(3, 4), reference=reference)
        assert verdicts(found) == {"x": "ok", "weight": "ok" if dw == 1 else "wrong"}


def test_under_the_users_autocast_and_no_grad():
    model = nn.Linear(4, 4)
    with torch.autocast("cpu", torch.bfloat16):
        model(leaf(3, 4))
        assert jn.check_vjp(model, leaf(3, 4))
    with torch.no_grad():
        assert verdicts(report(Gain(product(dw=2)), leaf(3, 4)))["weight"] == "wrong"


def test_an_argument_may_be_changed_in_place():
    x = leaf(5)
    assert jn.check_vjp(nn.ReLU(inplace=True), x)
    assert torch.equal(x, leaf(5))


def test_an_output_without_a_graph_is_never_passed_in_silence():
    found = report(lambda a, b: (a.sin(), b.detach().sin()), leaf(3), leaf(3, seed=1))
    assert verdicts(found) == {"a": "ok", "b": "wrong"}
    assert report(lambda x: x.detach().sin(), leaf(3)).verdict == "wrong"
    found = jn.check_vjp(lambda x: (x.sin(), x.detach().mean()), leaf(3))
    assert found.skipped == ("output[1]: it has no graph, so no gradient flows back from it",)


@dataclasses.dataclass
class Extras:
    loss: object
    name: str = "extras"


@pytest.mark.parametrize("holder", [Extras, lambda y: types.SimpleNamespace(inner=[Extras(y)])])
@pytest.mark.parametrize("factor", [1, 2])
def test_an_output_inside_an_object(holder, factor):
    in_torch = rule(lambda ctx, x: 1 * x, lambda ctx, dy: factor * dy)
    in_jax = with_rule(lambda x: 1 * x, lambda g, x: (factor * g,))
    assert bool(report(lambda x: (x.sin(), holder(in_torch(x))), leaf(3))) is (factor == 1)
    assert bool(report(lambda x: (jnp.sin(x), holder(in_jax(x))), normal(3))) is (factor == 1)


@pytest.mark.parametrize("slip", [0, 1])
def test_forward_mode(slip):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_forward(x, w)
            return x * w

        @staticmethod
        def jvp(ctx, dx, dw):
            x, w = ctx.saved_tensors
            return dx * w + (x + slip) * dw

    wanted = "wrong" if slip else "ok"
    model, x = Gain(Product.apply), leaf(2, 4).detach()
    assert verdicts(jn.check_jvp(model, x, raises=False)) == {"x": "ok", "weight": wanted}
    assert verdicts(jn.check_jvp(Product.apply, x, x[0], raises=False)) == {"x": "ok", "w": wanted}
    assert jn.check_jvp(torch.exp, torch.tensor([1 + 1j, 2j]), order=2)


def test_the_second_order_covers_weights():
    def backward(ctx, dy):
        x, w = ctx.saved_tensors
        return dy * w.detach(), (dy * x).sum(0)

    found = report(Gain(rule(lambda ctx, x, w: x * w, backward)), leaf(2, 4), order=2)
    assert [(row.leaf, row.verdict) for row in found.rows[2:]] == [
        *(("x", "ok"), ("weight", "wrong"), ("dy", "ok"))
    ]


@pytest.mark.parametrize("check", [jn.check_vjp, jn.audit, jn.check_finite, jn.search])
def test_the_habits_of_gradcheck_get_the_right_call(check):
    x, name = leaf(3, 4), check.__name__
    for f, args in (product(), (x, x[0])), (torch.sin, (x,)), (nn.Tanh(), (x,)):
        with pytest.raises(TypeError, match=rf"{name}\(f, \*inputs\)"):
            check(f, args)
    with pytest.raises(TypeError, match=r"functools.partial\(f, dim=...\)"):
        check(torch.softmax, x, dim=0)


def test_a_lazy_module_is_refused_untouched():
    model = nn.LazyLinear(2)
    with pytest.raises(ValueError, match="call it once first"):
        jn.check_vjp(model, leaf(3))
    assert model(leaf(3)).shape == (2,)


def test_jax_code_beside_a_module_is_still_jaxs():
    model = nn.Tanh()
    assert jn.check_vjp(lambda x: jax.nn.softplus(x) * bool(model), 0.5)


def faint_branch(dw, wide):
    """A loss that a weight moves by only some hundred roundings of float32."""
    gain = Gain(product(dw=dw), width=300)

    def loss():
        x = leaf(2, 300).detach()
        assert wide or gain.weight.dtype == torch.float32
        return 3 + 1e-6 * gain(x).float().sum(dtype=torch.float32)

    return report(loss).rows[0]


def test_a_cast_to_float32_does_not_keep_a_model_from_float64():
    assert faint_branch(1, wide=True).resolution < 1e-4 * faint_branch(1, wide=True).scale
    assert faint_branch(1.01, wide=True).verdict == "wrong"


def test_a_faint_gradient_is_not_taken_for_zero():
    assert faint_branch(2, wide=False).verdict != "ok"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_argument_goes_by_its_values(layout):
    a = leaf(3, 4).detach().relu().to_sparse(layout=layout).requires_grad_()
    doubled = rule(
        lambda ctx, a: a.to_dense(), lambda ctx, dy: (2 * dy).sparse_mask(*ctx.saved_tensors)
    )
    assert verdicts(report(lambda a, x: a.to_dense() @ x, a, leaf(4))) == {"a": "ok", "x": "ok"}
    assert "2 times" in report(doubled, a).rows[0].hint


@pytest.mark.parametrize("check", [jn.check_vjp, jn.check_finite])
@pytest.mark.parametrize("is_at_hand", [True, False])
def test_weights_that_stand_in_for_a_modules_own_do_not_stay(check, is_at_hand):
    model = nn.Linear(2, 2)
    hidden, weight = [model], model.weight

    def f(w, x):
        return torch.func.functional_call(hidden[0], {"weight": w}, (x,))

    assert check((lambda w, x: model and f(w, x)) if is_at_hand else f, leaf(2, 2), leaf(2))
    assert model.weight is weight


def test_a_module_that_is_made_in_the_call_is_left_whole_and_listed():
    made = []
    found = jn.check_vjp(lambda x: (made.append(nn.LayerNorm(3)), made[-1](x))[1], leaf(2, 3))
    assert list(verdicts(found)) == ["x"]
    assert made[0].weight.tolist() == [1, 1, 1]
    assert found.skipped[0].startswith("some weights")


def test_a_module_inside_a_transformation():
    model = nn.Sequential(nn.Linear(2, 1), nn.Tanh())
    assert jn.check_vjp(lambda x: torch.func.grad(lambda x: model(x).sum())(x), leaf(2))


def test_a_method_leaves_buffers_attributes_and_statistics_as_they_were():
    class Model(Counting):
        def loss(self, x):
            self.steps += 1
            return self.forward(x) * self.steps

    model, (mean, variance) = Model(), torch.ones(2, 4)
    model.steps = torch.zeros(())
    norm = partial(nn.functional.batch_norm, training=True)
    assert jn.check_vjp(lambda x: model.loss(x) + norm(x, mean, variance), leaf(6, 4))
    assert (model.calls, model.steps, mean.sum()) == (0, 0, 4)


def test_a_weight_that_gets_no_gradient_is_never_passed_in_silence():
    weight, plain = nn.Parameter(leaf(3)), leaf(3, seed=1)
    assert verdicts(report(lambda x: x * weight.detach(), leaf(3)))["weight"] == "wrong"
    assert report(lambda x: x * plain.detach(), leaf(3)).skipped[0].startswith("plain: ")


def test_a_model_that_an_object_holds_and_packed_sequences():
    trainer = types.SimpleNamespace(model=network(dw=2))
    assert report(lambda: trainer.model(TOKENS)).verdict == "wrong"
    packed = nn.utils.rnn.pack_sequence([leaf(3, 2), leaf(2, 2)])
    assert jn.check_vjp(nn.RNN(2, 2), packed._replace(data=packed.data.detach().requires_grad_()))


def test_a_size_among_the_arguments():
    assert jn.check_vjp(torch.reshape, leaf(2, 3), torch.Size([3, 2]))


def test_forward_mode_reaches_a_weight_by_any_route():
    model = nn.Linear(2, 1)
    assert jn.check_jvp(
        lambda x: model(x) + sum(p.square().sum() for p in model.parameters()), leaf(2)
    )


def test_a_context_is_no_argument_whatever_it_is_called():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda self, x: 2 * x)
        backward = staticmethod(lambda self, dy: 2 * dy)

    assert verdicts(report(Double.apply, leaf(2))) == {"x": "ok"}
