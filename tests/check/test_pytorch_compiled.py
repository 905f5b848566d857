"""Code under `torch.compile` is checked compiled, and may compile as much afterwards as before."""

from functools import partial

import pytest

import jaxnet as jn
from tests.check.rules import report
from tests.check.torch_rules import leaf, rule, torch, verdicts

nn = torch.nn
pytestmark = pytest.mark.ci


@pytest.fixture(autouse=True)
def empty_caches():
    torch.compiler.reset()


def counting(runs, after=lambda y: y):
    """A backend that notes each run, and passes the first output through `after`."""

    def backend(graph, example):
        def run(*args):
            runs.append([type(a) for a in example])
            first, *rest = graph(*args)
            return after(first), *rest

        return run

    return backend


@pytest.mark.filterwarnings("error:.*global hooks")
@pytest.mark.parametrize("check", [jn.check_vjp, partial(jn.search, budget=16)])
def test_the_limit_on_recompilations_is_left_whole(check):
    runs, layers = [], nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2))
    model = torch.compile(layers, backend=counting(runs), fullgraph=True)
    assert "ran compiled" in check(model, leaf(3, 2)).table()
    assert len(runs) > 500
    runs.clear()
    for rank in range(torch._dynamo.config.recompile_limit):
        model(leaf(*[5] * (rank + 1), 2))
    assert len(runs) == 8
    assert torch.SymInt not in runs[0]


def test_a_fault_of_the_compiled_code_alone_shows_also_for_a_weight_in_a_closure():
    weight, unused = leaf(2), leaf(2)
    spoilt = counting([], rule(lambda ctx, y: 1 * y, lambda ctx, dy: 2 * dy))
    f = torch.compile(lambda x: x * weight if x.ndim else unused, backend=spoilt, fullgraph=True)
    assert verdicts(report(f, leaf(2))) == {"x": "wrong", "tensor[2]": "wrong"}
    assert weight.grad is None


def test_a_weight_that_compiled_code_could_not_get_a_copy_of():
    weights = (leaf(2),)
    found = jn.check_vjp(torch.compile(lambda x: x * weights[0], backend="eager"), leaf(2))
    assert len(found.rows) == 2
    assert "without torch.compile" in found.table()


def test_compiled_code_may_draw_other_masks_than_eager_code():
    def backend(graph, example):
        return lambda *args: (torch.rand(1), graph(*args))[1]

    assert jn.check_vjp(torch.compile(nn.Dropout(), backend=backend), leaf(4, 4))
