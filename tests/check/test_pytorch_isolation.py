"""What a check of PyTorch code must not touch, and must not pass without having seen."""

import gc
import importlib
import io
import pdb
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest

import jaxnet as jn
from tests.check.rules import report
from tests.check.torch_rules import Gain, leaf, product, rule, torch, verdicts

nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")


def elsewhere(f, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(f, *args).result()


def test_the_accumulator_of_a_weight_keeps_its_hooks_and_is_never_run():
    model, arrivals = nn.Linear(2, 2), []
    accumulator = torch.autograd.graph.get_gradient_edge(model.weight).node
    accumulator.register_hook(lambda *_: arrivals.append(1))
    model.bias.register_post_accumulate_grad_hook(lambda _: arrivals.append(2))
    assert "since they may step" in jn.check_vjp(model, leaf(2)).table()
    assert not arrivals
    model(leaf(2)).sum().backward()
    assert sorted(arrivals) == [1, 2]


def test_a_hook_that_changes_a_gradient_counts():
    model = nn.Linear(2, 2)
    model.bias.register_hook(lambda gradient: 2 * gradient)
    assert verdicts(report(model, leaf(2))) == {"input": "ok", "weight": "ok", "bias": "wrong"}


def test_another_thread_keeps_its_steps_and_its_random_numbers():
    models, drawn = [nn.Linear(2, 2), nn.BatchNorm1d(2)], []

    def train():
        drawn.append(torch.rand(1).item())
        models[1](leaf(3, 2)).sum().backward()
        models[1].steps = len(drawn)

    found = report(lambda x: (elsewhere(train), models[0](x))[1], leaf(2))
    assert list(verdicts(found)) == ["x", "weight", "bias"]
    assert models[1].steps == models[1].num_batches_tracked == len(drawn)
    assert models[1].bias.grad.tolist() == [3 * len(drawn)] * 2
    assert len(set(drawn)) > 0.99 * len(drawn)


def test_two_threads_may_check_one_model():
    model = nn.Sequential(nn.Dropout(), Gain(product(), width=2))
    weight = model[1].weight
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(partial(jn.check_vjp, model), [leaf(3, 2), leaf(2, 2)]))
    assert model[1].weight is weight


@pytest.mark.parametrize("dw", [1, 2])
def test_a_model_that_runs_in_a_worker_thread_is_checked(dw):
    model, bias = nn.Sequential(nn.BatchNorm1d(4, affine=False), Gain(product(dw=dw))), leaf(4)
    found = report(lambda x: elsewhere(lambda: model(2 * x) + bias), leaf(3, 4))
    assert verdicts(found) == {"x": "ok", "1.weight": "ok" if dw == 1 else "wrong", "bias": "ok"}
    assert (model[0].num_batches_tracked, model[1].weight.grad, bias.grad) == (0, None, None)


def test_a_weight_that_is_read_only_at_other_points_is_spared_and_listed():
    spare, x = nn.BatchNorm1d(2), leaf(3, 2)
    start = x[0, 0].item()
    found = jn.check_vjp(lambda x: x if abs(x[0, 0] - start) < 0.1 else x + 0 * spare(x), x)
    assert {cause.partition(":")[0] for cause in found.skipped} >= {"spare.weight", "spare.bias"}
    assert (spare.num_batches_tracked, spare.weight.grad) == (0, None)


def scale_and_count(x, w, count):
    count.add_(1)
    return F.dropout(x * w)


def test_torchscript_gets_stand_ins_and_its_dropout_is_held_fixed():
    scripted, held = torch.jit.script(scale_and_count), (leaf(8), torch.zeros(()))
    model = torch.jit.script(nn.BatchNorm1d(8))
    found = jn.check_vjp(lambda x: scripted(model(x), *held), leaf(3, 8))
    assert list(verdicts(found)) == ["x", "weight", "bias", "tensor[8]"]
    assert (held[0].grad, held[1], model.weight.grad, model.num_batches_tracked) == (
        None,
        0,
        None,
        0,
    )


@pytest.mark.parametrize("hold", [tuple, list, lambda a: dict(enumerate(a))])
def test_a_weight_is_found_in_any_container(hold):
    weights, wrong = hold([leaf(4)]), product(dw=2)
    assert verdicts(report(lambda x: wrong(x, weights[0]), leaf(3, 4)))["tensor[4]"] == "wrong"
    assert weights[0].grad is None


def test_state_in_a_variable_or_in_an_argument_is_put_back():
    total = before = torch.zeros(2)
    cache = types.SimpleNamespace(keys=[torch.ones(2)])

    def f(x, cache):
        nonlocal total
        total = total + x.detach()
        cache.keys.append(x)
        return sum(cache.keys) ** 2

    assert jn.check_vjp(f, leaf(2), cache)
    assert total is before
    assert len(cache.keys) == 1


def test_a_weight_that_the_function_caches_is_the_users_afterwards():
    model, cache = nn.Linear(2, 2), {}
    assert jn.check_vjp(lambda x: model(x) @ cache.setdefault("w", model.weight), leaf(2))
    assert cache["w"] is model.weight


@pytest.mark.parametrize("hold", [lambda w: w.T, lambda w: [2 * w.T]])
def test_what_it_computes_from_a_weight_is_not_left_in_its_cache(hold):
    model, cache, x = nn.Linear(2, 2, bias=False), {}, torch.ones(2, 2)

    def f(x):
        return x @ cache.setdefault("transposed", hold(model.weight))[0]

    found = report(f, x, skip=["two_steps", "updated_inputs"])
    assert (found.verdict, cache) == ("ok", {})


@pytest.mark.parametrize("check", [jn.check_vjp, jn.audit])
@pytest.mark.parametrize("hold", [set, dict.fromkeys, tuple, None])
@pytest.mark.ci
def test_code_that_knows_a_weight_by_identity_goes_the_same_way(check, hold):
    model, wrong = nn.Linear(2, 2), doubled()
    chosen = hold([model.weight]) if hold else {id(model.weight)}
    model.weight.reads = torch.zeros(())

    def f():
        model.weight.reads += 1
        is_chosen = id(model.weight) in (map(id, chosen) if hold else chosen)
        return (wrong(model.weight) if is_chosen else model.weight) + model.bias

    assert check(lambda x: x * f(), leaf(2), raises=False).verdict == "wrong"
    assert (vars(model.weight), model.weight.grad) == ({"reads": 0}, None)


def test_such_a_weight_is_checked_in_torchscript_and_left_out_in_another_thread():
    scripted, model = torch.jit.script(nn.Linear(2, 2, bias=False)), nn.Linear(2, 2, bias=False)
    chosen, x = {scripted.weight, model.weight}, leaf(2)
    found = jn.check_vjp(lambda x: chosen and scripted(x), x)
    assert [(row.leaf, row.scale > 0) for row in found.rows] == [("x", True), ("weight", True)]
    found = jn.check_vjp(lambda x: chosen and elsewhere(model, x), x)
    assert [row.leaf for row in found.rows] == ["x"]
    assert any("no copy could take its place" in cause for cause in found.skipped)
    assert model.weight.grad is None


@pytest.mark.parametrize("error", [KeyboardInterrupt, ArithmeticError])
def test_a_method_that_stops_before_it_reads_a_weight_is_undone(error):
    class Counting(nn.Linear):
        def encode(self, x):
            self.calls += 1
            raise error

    model = Counting(2, 2)
    model.calls = 0
    with pytest.raises(error):
        jn.check_vjp(lambda x: model.encode(x), leaf(2))
    assert model.calls == 0


class Calling(nn.Module):
    def __init__(self, f):
        super().__init__()
        self.f = f

    def forward(self, x):
        return self.f(x)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "ok"), (2, "wrong")])
@pytest.mark.parametrize("is_offloaded", [False, True])
def test_a_rule_may_differentiate_its_saved_weight_in_a_new_module(factor, verdict, is_offloaded):
    shift, copying = torch.ones(2), torch.autograd.graph.saved_tensors_hooks

    def f(x, w):
        def backward(ctx, dy):
            saved_x, saved_w = ctx.saved_tensors
            x = saved_x.detach().requires_grad_()
            with torch.enable_grad():
                y = (x * w + shift).sin()
            dx, dw = Calling(lambda dy: torch.autograd.grad(y, (x, saved_w), dy))(dy)
            return dx, factor * dw

        with copying(torch.detach, torch.clone) if is_offloaded else nullcontext():
            return rule(lambda ctx, x, w: (x * w + shift).sin(), backward)(x, w)

    found = report(f, leaf(2), leaf(2, seed=1), skip=["frozen_inputs"])  # `grad` would raise
    assert verdicts(found) == {"x": "ok", "w": verdict}


def test_a_tensor_that_a_call_makes_for_a_new_module_keeps_its_views():
    scale, seen = torch.tensor(3.0), set()

    def f(x):
        gains = torch.zeros(2)
        first = gains[0]
        Calling(lambda value: gains.fill_(value))(scale)
        seen.add(first.item())
        return first * x

    assert jn.check_vjp(f, leaf(2))
    assert seen == {3}


def test_the_modules_that_each_call_makes_do_not_pile_up():
    layers, scale = nn.Sequential(nn.Linear(1, 1), nn.Tanh()), torch.tensor(3.0)
    made, counts = weakref.WeakSet(), []

    def f(x):
        made.add(part := layers[:1])
        if len(made) > 50:
            gc.collect()
        counts.append(len(made))
        return scale * part(x)

    assert list(verdicts(jn.check_vjp(f, leaf(1)))) == ["x", "0.weight", "0.bias"]
    assert len(counts) > 100
    assert max(counts) <= 50


def test_a_sparse_buffer_and_a_tensor_on_a_weight_are_spared():
    model = nn.Linear(2, 2)
    model.register_buffer("links", torch.eye(2).to_sparse())
    model.weight.reads = torch.zeros(())

    def f(x):
        model.weight.reads.add_(1)
        model.links.mul_(0.5)
        return model(x)

    assert jn.check_vjp(f, leaf(2))
    assert (model.links.to_dense().tolist(), model.weight.reads) == ([[1, 0], [0, 1]], 0)


def test_forward_mode_takes_a_weight_that_no_module_holds():
    weight = leaf(3, seed=1)
    assert list(verdicts(jn.check_jvp(lambda x: x * weight, leaf(3)))) == ["x", "weight"]


def test_a_pair_neither_changes_nor_trains_what_it_closes_over():
    norm, labels = nn.BatchNorm1d(2), torch.tensor([1, -1, 0])

    def forward(x, labels):
        return norm(x) * labels.clamp_(min=0)[:, None]

    def backward(dy, x, labels):
        forward(x.requires_grad_(), labels).backward(dy)
        return x.grad, None

    assert jn.check_rule(forward, backward, leaf(3, 2), labels)
    assert (norm.num_batches_tracked, norm.weight.grad, labels[1]) == (0, None, -1)


def doubled():
    return rule(lambda ctx, x: 1 * x, lambda ctx, dy: 2 * dy, "Doubled")


@pytest.mark.ci
def test_audit_sees_rules_at_a_debuggers_prompt_and_under_a_profiler():
    found = []
    names = {"audit": lambda: found.append(jn.audit(doubled(), leaf(2), raises=False).verdict)}
    prompt = pdb.Pdb(stdin=io.StringIO("audit()\nquit\n"), stdout=io.StringIO(), readrc=False)
    prompt.run("pass", names)
    with torch.profiler.profile(with_stack=True):
        names["audit"]()
        assert jn.search(torch.take, leaf(3), torch.tensor([0, 2]), budget=1)
    assert found == ["wrong", "wrong"]


def test_audit_does_not_pass_a_rule_that_it_could_not_record():
    wrong, right = doubled(), product()
    found = jn.audit(lambda x: elsewhere(wrong, right(x, x[0])), leaf(2, 2), raises=False)
    assert [(row.rule.split()[0], row.verdict) for row in found.rows if row.fails] == [
        ("Doubled", "inconclusive")
    ]


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("check", [jn.check_vjp, jn.check_jvp])
def test_a_padding_row_is_frozen(check, is_tied):
    table, tokens = nn.Embedding(3, 2, padding_idx=-1), torch.tensor([0, 2, 2, 1])
    found = check(lambda t: table(t).exp() @ (table.weight.T if is_tied else torch.ones(2)), tokens)
    assert "Row 2 of weight is a padding_idx" in found.table()


def test_so_is_that_of_an_exported_lookup():
    table, ids = leaf(3, 2), torch.tensor([0, 1, 2])
    assert jn.check_vjp(lambda t: torch.ops.aten.embedding.default(t, ids, 1), table)
    assert "padding" not in str(jn.check_vjp(lambda t: torch.embedding(t, ids, -1), table))


@pytest.mark.parametrize("leaks", [False, True])
def test_a_hand_written_lookup_must_keep_it_frozen(leaks):
    def backward(ctx, dy):
        tokens, table = ctx.saved_tensors
        return None, torch.zeros_like(table).index_add(
            0, tokens, dy * (leaks | (tokens > 0))[:, None]
        )

    lookup = rule(lambda ctx, t, w: F.embedding(t, w, padding_idx=0), backward)
    assert bool(report(lookup, torch.tensor([0, 2]), leaf(3, 2))) is not leaks


@pytest.mark.parametrize("check", [jn.check_vjp, partial(jn.search, budget=2)])
@pytest.mark.ci
def test_jagged_and_sparse_arguments(check):
    jagged = torch.nested.nested_tensor_from_jagged(leaf(3, 2).detach(), torch.tensor([0, 1, 3]))
    assert check(lambda x, w: x.sin() * w, jagged.requires_grad_(), torch.tensor(2.0))
    assert check(lambda x: doubled()(x.values()), jagged, raises=False).verdict == "wrong"
    assert "constant" not in check(torch.sparse.mm, torch.eye(2).to_sparse(), leaf(2, 2)).table()
    with pytest.raises(TypeError, match="is nested"):
        jn.audit(torch.sin, jagged)


@pytest.mark.filterwarnings("ignore:Sparse .* beta")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.jagged])
def test_a_searchs_line_makes_a_sparse_argument_again(layout):
    def f(x):
        return doubled()(x.values() if x.is_nested else x.to_dense())

    x = torch.tensor([[1.0, 0], [0, 2], [3, 0]])
    if layout == torch.jagged:
        x = torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 1, 3]))
    else:
        x = x.to_sparse(layout=layout)
    line = jn.search(f, x.requires_grad_(), raises=False).line
    with pytest.raises(jn.GradientError, match="gives 2 times"):
        eval(line, {"f": f, "jn": jn, "np": np, "torch": torch})


class WithoutDoubles(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if torch.is_tensor(result) and result.dtype == torch.float64:
            raise TypeError("this device has no float64")
        return result


@pytest.mark.parametrize("check", [jn.check_vjp, jn.audit, partial(jn.search, budget=4)])
@pytest.mark.parametrize("rows", [2, 200])
@pytest.mark.ci
def test_a_device_without_float64(check, rows):
    with WithoutDoubles():
        assert check(Gain(product()), leaf(rows, 4))
        assert check(Gain(product(dw=2)), leaf(rows, 4), raises=False).verdict == "wrong"


def test_an_accelerators_generator_is_held_fixed(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    backend = types.SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 1,
        get_rng_state=lambda device: generator.get_state(),
        set_rng_state=lambda state, device: generator.set_state(state),
    )
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: "mps")
    monkeypatch.setattr(torch, "get_device_module", lambda device: backend)
    before = generator.get_state()
    assert jn.check_vjp(lambda x: x * torch.rand(3, generator=generator), leaf(3))
    assert torch.equal(generator.get_state(), before)


def test_an_earlier_pytorch_is_refused(monkeypatch):
    package, version = importlib.import_module("jaxnet.check.pytorch"), type(torch.__version__)
    for supported in "2.7.0a0+git", "2.10.1":
        monkeypatch.setattr(torch, "__version__", version(supported))
        importlib.reload(package)
    monkeypatch.setattr(torch, "__version__", version("2.6.0+cu124"))
    with pytest.raises(ImportError, match=r"PyTorch 2\.6\.0\+cu124, expected 2\.7 or later"):
        importlib.reload(package)
