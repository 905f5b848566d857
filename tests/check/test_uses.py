"""Each use catches a fault that no other does, and passes the mended rule."""

import numpy as np
import pytest

import jaxnet as jn
from jaxnet.check.access.sessions import Habit
from jaxnet.check.uses.table import USES
from tests.check.rules import normal, report
from tests.check.torch_rules import Gain, as_dense, leaf, product, rule, torch


def sine(read_dy=lambda ctx, dy: dy, read_x=lambda ctx, x: x, first=lambda ctx, x: None):
    def forward(ctx, x):
        y = x.sin()
        first(ctx, x)
        return y

    return rule(forward, lambda ctx, dy: read_dy(ctx, dy) * read_x(ctx, *ctx.saved_tensors).cos())


def repeats(bug):
    """It loses an update whenever it gets the same cotangent for the third time."""
    seen = []

    def read(ctx, dy):
        seen.append(dy.sum().item())
        return dy * (1 - bug * (seen.count(seen[0]) == 3 and seen[-1] == seen[0]) / 2)

    return sine(read), (leaf(3, 4),)


def first_call(bug):
    trials = iter([3 if bug else 1])
    return sine(lambda ctx, dy: next(trials, 1) * dy), (leaf(3, 4),)


def dy_unchanged(bug):
    def backward(ctx, dy):
        return (dy if bug else dy.clone()).masked_fill_(ctx.saved_tensors[0] < 0, 0)

    return rule(lambda ctx, x: x.relu(), backward), (leaf(3, 4),)


def inputs_unchanged(bug):
    def keep_slope(ctx, x):
        ctx.slope = x.data.cos_() if bug else x.cos()

    return rule(lambda ctx, x: (x.sin(), keep_slope(ctx, x))[0], lambda ctx, dy: dy * ctx.slope), (
        leaf(3, 4),
    )


def outputs_unchanged(bug):
    def forward(ctx, x):
        y = x.sin()
        ctx.scratch = y.data if bug else torch.zeros_like(x)
        return y

    def backward(ctx, dy):
        return ctx.scratch.copy_(dy * ctx.saved_tensors[0].cos()).clone()

    return rule(forward, backward), (leaf(3, 4),)


def two_forwards(bug):
    shared = {}
    keep = lambda ctx, x: shared.update(x=x.detach().clone())  # noqa: E731
    return sine(read_x=lambda ctx, x: shared["x"] if bug else x, first=keep), (leaf(3, 4),)


def second_backward(bug):
    def backward(ctx, dy):
        return ctx.slope.mul_(dy).clone() if bug else ctx.slope * dy

    return rule(lambda ctx, x: (setattr(ctx, "slope", x.cos()), x.sin())[1], backward), (leaf(5),)


def two_steps(bug):
    def backward(ctx, dy):
        (ctx.total.copy_ if bug else ctx.total.add_)(2 * dy)

    def forward(ctx, x):
        ctx.total = x.main_grad
        return 2 * x

    x = leaf(5)
    x.main_grad = torch.zeros(5)
    return rule(forward, backward), (x,)


def used_twice(bug):
    buffers = {}

    def backward(ctx, dy):
        dx = buffers.setdefault(dy.dtype, torch.zeros_like(dy))
        dx.data.copy_(dy * ctx.saved_tensors[0].cos())
        return dx if bug else dx.clone()

    return rule(lambda ctx, x: x.sin(), backward), (leaf(5),)


def inputs_as_given(bug):
    x = leaf(1, 4).detach().expand(3, 4).requires_grad_()
    return sine(read_x=lambda ctx, x: as_dense(x) if bug else x), (x,)


def dy_layouts(bug):
    read = lambda ctx, dy: as_dense(dy if bug and dy.stride(-1) == 1 else dy.contiguous())  # noqa: E731
    return sine(read), (leaf(3, 4),)


def output_changed(bug):
    def forward(ctx, x):
        ctx.y = (y := x.exp()).detach() if bug else x.exp()
        return y if bug else x.exp()

    return rule(forward, lambda ctx, dy: dy * ctx.y), (leaf(5),)


def frozen_inputs(bug):
    def backward(ctx, dy):
        return dy, dy, dy * (ctx.needs_input_grad[1] or not bug)

    return rule(lambda ctx, a, b, c: a + b + c, backward), [leaf(3, seed=i) for i in range(3)]


def pair_of_outputs(backward):
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return 2 * x, 3 * x

    return rule(forward, backward), (leaf(4),)


def unused_outputs(bug):
    def backward(ctx, first, second):
        if first is None and (bug or second is None):
            return None
        return sum(k * dy for k, dy in [(2, first), (3, second)] if dy is not None)

    return pair_of_outputs(backward)


def no_cotangent(bug):
    def backward(ctx, *dy):
        terms = [k * part for k, part in zip((2, 3), dy, strict=True) if part is not None]
        return sum(terms) if terms else torch.full_like(ctx.saved_tensors[0], bug)

    return pair_of_outputs(backward)


def uncleared_memory(bug):
    def backward(ctx, dy):
        garbage = torch.empty_like(dy)  # as a buffer that is only ever multiplied by 0
        is_filled = bug and torch.are_deterministic_algorithms_enabled()
        return dy + 0 * (garbage if is_filled else garbage.nan_to_num())

    return rule(lambda ctx, x: x.clone(), backward), (leaf(5),)


def create_graph(bug):
    return sine(lambda ctx, dy: dy * (1 + bug * torch.is_grad_enabled())), (leaf(5),)


def offloading(bug):
    def mark(ctx, x):
        x.is_plain = True

    return sine(read_x=lambda ctx, x: x + (bug and not hasattr(x, "is_plain")), first=mark), (
        leaf(5),
    )


def updated_inputs(bug):
    def remember(ctx, x):
        vars(x).setdefault("copy", x.detach().clone())
        ctx.x = x.copy if bug else x

    return sine(read_x=lambda ctx, x: ctx.x, first=remember), (leaf(5),)


@pytest.mark.parametrize("name", [use.name for use in USES if Habit.SEARCHED not in use.needs])
def test_a_use_catches_its_fault_and_can_be_skipped(name):
    def checked(bug, **options):
        f, args = globals()[name](bug)
        return report(f, *args, **options)

    found = checked(True)
    assert found.verdict == "wrong"
    assert {row.use for row in found.rows if row.fails} == {name}
    assert f"skip=['{name}']" in next(row.hint for row in found.rows if row.fails)
    follows = {"two_steps": ["used_twice"], "repeats": ["two_forwards"]}.get(
        name, []
    )  # it moves on
    accepted, mended = checked(True, skip=[name, *follows]), checked(False)
    assert accepted
    assert f"Done without the use {name}" in accepted.table()
    assert mended
    assert not mended.skipped


def test_a_row_has_both_values():
    f, (x,) = first_call(True)
    (row,) = report(f, x).rows
    assert row.hand == pytest.approx(3 * row.numeric)
    assert 0.5 <= abs(row.numeric / x.cos()[row.index].item()) <= 1.5
    assert row.error == pytest.approx(2)


@pytest.mark.parametrize("adds", [True, False])
def test_a_fused_kernel_may_add_to_main_grad(adds):
    def backward(ctx, dy):
        x, w = ctx.saved_tensors
        (ctx.main.add_ if adds else ctx.main.copy_)((dy * x).sum(0))
        return dy * w, None

    model = Gain(rule(lambda ctx, x, w: (setattr(ctx, "main", w.main_grad), x * w)[1], backward))
    model.weight.main_grad = main = torch.ones(4)
    assert [row.use for row in report(model, leaf(3, 4)).rows] == ["", "" if adds else "two_steps"]
    assert model.weight.main_grad is main
    assert main.tolist() == [1] * 4


@pytest.mark.parametrize("bug", [True, False])
def test_one_tensor_in_two_places(bug):
    def forward(ctx, a, b):
        ctx.is_same = a is b
        return a * b

    def backward(ctx, dy):
        a, b = ctx.saved_tensors
        return dy * b, None if bug and ctx.is_same else dy * a

    x = leaf(4)
    assert bool(report(rule(forward, backward), x, x)) is not bug


def test_a_forward_pass_that_misreads_the_users_input():
    f = rule(lambda ctx, x: 2 * as_dense(x), lambda ctx, dy: 2 * dy)
    found = report(f, leaf(1).detach().expand(4).requires_grad_())
    assert "other values" in found.rows[-1].hint


def test_a_rule_that_raises_in_a_use_that_programs_need_does_not_pass():
    found = report(sine(lambda ctx, dy: dy.view(-1).view(dy.shape)), leaf(3, 4))
    assert (found.verdict, found.rows[-1].use) == ("inconclusive", "dy_layouts")


def test_one_that_programs_can_do_without_is_only_listed():
    once = sine(
        lambda ctx, dy: vars(ctx).pop("scale") * dy, first=lambda c, x: vars(c).update(scale=1)
    )
    found = report(once, leaf(3))
    assert found
    assert found.skipped == ("the use second_backward: KeyError: 'scale'",)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sum_in_another_order_is_no_fault(dtype):
    def backward(ctx, dy):
        return dy, dy[torch.randperm(len(dy), generator=shuffler)].float().sum(0).to(dy.dtype)

    shuffler, add = torch.Generator().manual_seed(0), rule(lambda ctx, x, b: x + b, backward)
    # The bias has no effect, so its gradient is nothing but rounding.
    assert report(lambda x, b: add(x, b).softmax(0), leaf(40, 3, dtype=dtype), leaf(3, dtype=dtype))


def test_a_fault_shows_beside_kinks_and_in_one_row_of_many():
    def backward(ctx, dy):
        dx = dy * (ctx.saved_tensors[0] > 0)
        dx[-1] *= dy.is_contiguous()
        return dx

    x = leaf(2048, 80, dtype=torch.bfloat16).detach()
    x[:500] = 0
    (row,) = report(rule(lambda ctx, x: x.relu(), backward), x.requires_grad_()).rows
    assert (row.use, row.index[0]) == ("dy_layouts", 2047)


def test_settings_are_as_they_were():
    assert report(product(), leaf(3, 4), leaf(4))
    assert not torch.are_deterministic_algorithms_enabled()
    assert not torch.is_deterministic_algorithms_warn_only_enabled()


@pytest.mark.parametrize("bug", [True, False])
def test_the_second_order_passes_through_the_cotangent(bug):
    found = report(sine(lambda ctx, dy: dy.detach() if bug else dy), leaf(3), order=2)
    assert [row.verdict for row in found.rows] == ["ok", "ok", "wrong" if bug else "ok"]
    assert found.rows[2].leaf == "dy"


@pytest.mark.parametrize("shared", ["signs", "labels", "data", "output"])
def test_whatever_two_forward_passes_share_shows(shared):
    store = {}

    def forward(ctx, x, data, labels):
        ctx.own = {"signs": x > 0, "labels": labels, "data": data}
        store.update(ctx.own)
        y = x.relu() * data * labels
        return store.setdefault(y.dtype, y.clone()).data.copy_(y) if shared == "output" else y

    def backward(ctx, dy):
        signs, labels, data = (store[k] if k == shared else a for k, a in ctx.own.items())
        return dy * signs * labels * data, None, None

    args = leaf(6), leaf(6, seed=1).detach(), torch.tensor([3, 1, 4, 1, 5, 2])
    assert "two_forwards" in [row.use for row in report(rule(forward, backward), *args).rows]


@pytest.mark.parametrize("needs", [(False, True, True), (True, False, False), (True, True, False)])
def test_every_subset_of_three_inputs_is_frozen(needs):
    backward = lambda ctx, dy: [dy * (ctx.needs_input_grad != needs)] * 3  # noqa: E731
    f = rule(lambda ctx, a, b, c: a + b + c, lambda ctx, dy: tuple(backward(ctx, dy)))
    assert report(f, *(leaf(2, seed=i) for i in range(3))).verdict == "wrong"


@pytest.mark.parametrize(
    "is_missed",
    [
        lambda dy: dy.stride() == (4, 8, 1),
        lambda dy: dy.stride(-1) == 0 and dy.stride(0),
        lambda dy: dy.stride(0) == 0 and dy.stride(-1),
        lambda dy: dy.is_contiguous() and dy.storage_offset(),
    ],
)
def test_dy_as_heads_partial_sums_and_cat_send_it(is_missed):
    f = sine(lambda ctx, dy: dy.flip(0).flip(-1) + 1 if is_missed(dy) else dy)
    assert report(f, leaf(2, 3, 4)).rows[0].use == "dy_layouts"


def test_a_pair_gets_the_layout_that_it_was_given():
    x = np.asfortranarray(np.float64(normal(3, 4)))
    by_memory = lambda dy, x: dy * np.cos(x.ravel("K").reshape(x.shape))  # noqa: E731
    assert not jn.check_rule(np.sin, by_memory, x, raises=False)
    from_the_start = lambda dy, x: dy * x.as_strided(x.shape, x.stride(), 0).cos()  # noqa: E731
    assert not jn.check_rule(torch.sin, from_the_start, leaf(8)[4:], raises=False)


@pytest.mark.parametrize("goes_by_version", [True, False])
def test_a_cache_of_a_weight_must_follow_its_updates(goes_by_version):
    def forward(ctx, x, w):
        key = w._version if goes_by_version else 0
        ctx.w = vars(w).setdefault(f"copy{key}", w.detach().clone())
        return x * w

    backward = lambda ctx, dy: (dy * ctx.w, (dy * ctx.saved_tensors[0]).sum(0))  # noqa: E731
    assert bool(report(Gain(rule(forward, backward)), leaf(3, 4))) is goes_by_version


def test_a_use_that_an_accepted_write_rules_out_is_listed():
    f = rule(lambda ctx, x: 1 * x.data.mul_(2), lambda ctx, dy: 2 * dy)
    assert "the use used_twice" in report(f, leaf(4), skip=["inputs_unchanged"]).table()


def test_a_rule_that_is_inexact_on_purpose_must_still_leave_dy_alone():
    f = rule(lambda ctx, x: x.sign(), lambda ctx, dy: dy.mul_(0.5))
    assert report(lambda x: f(x), leaf(4), inexact=["x"]).rows[-1].use == "dy_unchanged"
    g, (b,) = two_forwards(True)
    assert not report(lambda a, b: a.detach() + 2 * a + g(b), leaf(4), b, inexact=["a"])


def test_state_that_a_forward_pass_keeps_in_an_argument_is_mentioned():
    def norm(x, mean, variance):
        return torch.nn.functional.batch_norm(x, mean, variance, training=True)

    assert "changes mean" in jn.check_vjp(norm, leaf(5, 2), torch.zeros(2), torch.ones(2)).table()


def test_a_rule_that_refuses_a_second_derivative_gives_a_row():
    backward = torch.autograd.function.once_differentiable(lambda ctx, dy: 2 * dy)
    found = report(rule(lambda ctx, x: 2 * x, backward), leaf(3), order=2)
    assert not found
