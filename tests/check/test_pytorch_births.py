"""`check_finite` on PyTorch. A line that is to blame ends in `# here`."""

import inspect

import numpy as np
import pytest

import jaxnet as jn

torch = pytest.importorskip("torch")
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint


def leaf(*values):
    return torch.tensor(values, requires_grad=True)


def line_in(function):
    lines, start = inspect.getsourcelines(function)
    return start + next(i for i, line in enumerate(lines) if line.rstrip().endswith("# here"))


def root_at_zero(x):
    squares = x * x
    return squares.sum().sqrt()  # here


def hidden_branch(x):
    roots = x.sqrt()  # here
    return torch.where(x > 0, roots, 0).sum()


def hidden_at_zero(x):
    logs = x.log()  # here
    return torch.where(x > 0, logs, 0).sum()


def overflow_then_mask(x):
    grown = x.exp()  # here
    return grown.masked_fill(x > 50, 0).sum()


def empty_softmax(x):
    scores = x.masked_fill(x > 0, -torch.inf)
    return (scores.softmax(0) * x).sum()  # here


def log_of_zero(x):
    return (x * x.log()).sum()  # here


def division(x):
    total = x.sum()
    return (x / total).sum()  # here


def edge(x):
    return x.clamp(-1, 1).acos().sum()  # here


def beside_a_harmless_one(x):
    harmless = (x.detach() - 5).log()
    harmful = (x - 1).sqrt()  # here
    both = torch.stack([harmless, harmful])
    return both[1].sum()


def in_place_through_a_view(x):
    y = 1 * x
    y[1:].sub_(2).sqrt_()  # here
    return y.sum()


def block(x):
    return (x - 1).pow(0.5)  # here


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.sqrt())
        return y

    @staticmethod
    def backward(ctx, dy):
        return dy / (2 * ctx.saved_tensors[0])  # here


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, dy):
        dx = torch.empty_like(dy)  # here
        dx.numpy()[:] = np.nan
        return dx


@pytest.mark.parametrize(
    ("f", "home", "x", "operation", "words"),
    [
        (root_at_zero, None, (0.0, 0.0), "sqrt", "no finite slope at 0"),
        (hidden_branch, None, (1.0, -1.0), "sqrt", "A where hides"),
        (hidden_at_zero, None, (1.0, 0.0), "log", "A where hides"),
        (overflow_then_mask, None, (1.0, 200.0), "exp", "before a mask"),
        (empty_softmax, None, (1.0, 2.0), "softmax", "softmax over nothing"),
        (log_of_zero, None, (1.0, 0.0), "log", "stay with logarithms"),
        (division, None, (1.0, -1.0), "div", "divisor"),
        (edge, None, (0.5, 1.0), "acos", "edge"),
        (beside_a_harmless_one, None, (2.0, 1.0), "sqrt", "at entry [1]"),
        (in_place_through_a_view, None, (3.0, 1.0), "sqrt", "sqrt(-1) is nan"),
        (lambda x: checkpoint(block, x, use_reentrant=True), block, (1.0, 2.0), "pow", "root"),
        (lambda x: checkpoint(block, x, use_reentrant=False), block, (1.0, 2.0), "pow", "root"),
        (Root.apply, Root, (0.0, 2.0), "div", "divisor"),
        (lambda x: Kernel.apply(x.sin()), Kernel, (1.0, 2.0), "empty_like", "is nan"),
    ],
)
def test_the_line_is_named_with_its_cure(f, home, x, operation, words):
    (row,) = jn.check_finite(f, leaf(*x), raises=False).rows
    assert row.rule == f"{operation} at test_pytorch_births.py:{line_in(home or f)}"
    assert words in row.hint


def test_what_reaches_neither_value_nor_gradient_passes():
    def masked(x):
        return x.masked_fill(x > 1, -torch.inf).softmax(0)[0] + (-x.detach()).log().nan_to_num()

    assert jn.check_finite(masked, leaf(0.5, 0.7, 2.0))
    assert "value" in jn.check_finite(torch.log, leaf(-1.0), raises=False).rows[0].hint
    assert jn.check_finite(torch.log, torch.ones(2), raises=False).verdict == "inconclusive"


def test_a_nan_in_a_weight_or_an_argument_is_named():
    model, x = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh()), torch.ones(3, 2)
    assert jn.check_finite(model, x)
    x[1, 0] = torch.nan
    assert "came in with input" in jn.check_finite(model, x, raises=False).rows[0].hint
    model[0].weight.data[0, 0] = torch.nan
    assert "came in with 0.weight" in jn.check_finite(model, x[:1], raises=False).rows[0].hint
    assert model[0].weight.grad is None
    assert not torch.is_anomaly_enabled()


def test_through_zeros_without_memory_and_into_a_sparse_gradient():
    found = jn.check_finite(lambda x: x.sgn() * x.abs().sqrt(), leaf(0.0, 1.0), raises=False)
    assert found.rows[0].rule.startswith("sqrt at")
    table = torch.nn.Embedding.from_pretrained(torch.zeros(3, 2), freeze=False, sparse=True)
    found = jn.check_finite(lambda t: table(t).sqrt(), torch.tensor([1]), raises=False)
    assert found.rows[0].rule.startswith("sqrt at")


@pytest.mark.parametrize("check", [jn.check_finite, jn.audit])
def test_a_gradient_that_cannot_be_followed_does_not_pass(check):
    weight = leaf(0.0, 1.0)
    earlier = 2 * weight
    found = check(lambda x: Root.apply(x) + earlier * weight.sqrt(), leaf(1.0, 2.0), raises=False)
    assert [row.leaf for row in found.rows if row.verdict == "inconclusive"] == ["weight"]
