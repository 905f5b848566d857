"""However a check ends, all that a model reaches, and every setting, is as it was."""

import gc
import logging
import sys
import types
import warnings
from collections import deque
from contextlib import suppress
from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxnet as jn
from tests.check.torch_rules import Gain, leaf, product, torch

nn = torch.nn

WIDTH = 300
"""Leaves of this size are checked whole, in few calls."""


class Messy(nn.Module):
    """It changes all that it holds, and reaches its second expert only at other points."""

    def __init__(self, rule=None, is_frozen=False):
        super().__init__()
        self.gain, self.norm = (
            Gain(rule or product(), width=WIDTH),
            nn.BatchNorm1d(WIDTH, affine=False),
        )
        self.hidden = ([nn.BatchNorm1d(WIDTH)],)
        self.state = {"mean": torch.zeros(WIDTH), "log": deque(), "seen": np.zeros(1)}
        self.notes, self.calls = types.SimpleNamespace(shapes=[[]]), 0
        self.generator, self.fault = torch.Generator().manual_seed(0), lambda: None
        self.gain.weight.grad = torch.ones(WIDTH)
        self.gain.weight.register_post_accumulate_grad_hook(
            lambda w: w.data.sub_(1).requires_grad or None
        )
        for part in self.gain, self.hidden[0][0]:  # forward mode takes a pass for each entry
            part.requires_grad_(not is_frozen)

    def forward(self, x):
        self.calls += 1
        self.state["mean"].add_(x.detach().mean(0))
        self.state["log"].append(x)
        self.state["seen"] += 1
        self.fault()
        self.notes.shapes[0].append(x.shape)
        self.register_buffer("last", x.detach())
        self.norm.register_forward_hook(lambda *_: None)
        if self.gain.weight.requires_grad:
            self.gain.weight.register_hook(lambda gradient: self.fault())
        if abs(x[0, 0].item() - FIRST) > 0.1:
            x = x + 0 * self.hidden[0][0](x)
        torch.rand(1, generator=self.generator)
        return self.gain(nn.functional.dropout(self.norm(x), 0.2))


class NumpyNorm:
    def __init__(self):
        self.mean, self.history, self.fault = np.zeros(2), [], lambda: None

    def forward(self, x):
        self.mean *= 0.9
        self.fault()
        self.mean += 0.1 * x.mean(0)
        self.history.append(x)
        return x - x.mean(0)

    def backward(self, dy, x):
        return dy - dy.mean(0)


X = leaf(3, WIDTH)
FIRST, ARRAY = X[0, 0].item(), np.arange(6.0).reshape(3, 2) ** 2

CHECKS = {
    "check_vjp": (Messy, lambda m: jn.check_vjp(m, X, raises=False)),
    "closure": (Messy, lambda m: jn.check_vjp(lambda x: m.forward(x), X, raises=False)),
    "reference": (Messy, lambda m: jn.check_vjp(m, X, reference=m, order=2, raises=False)),
    "check_jvp": (
        partial(Messy, torch.mul, is_frozen=True),
        lambda m: jn.check_jvp(lambda t: m(t * X.detach()), leaf(), raises=False),
    ),
    "audit": (Messy, lambda m: jn.audit(m, X, raises=False)),
    "check_finite": (Messy, lambda m: jn.check_finite(lambda x: m(x).sqrt(), X, raises=False)),
    "search": (Messy, lambda m: jn.search(m, X, budget=1, raises=False)),
    "check_rule": (NumpyNorm, lambda m: jn.check_rule(m.forward, m.backward, ARRAY)),
    "check_grad": (
        NumpyNorm,
        lambda m: jn.check_grad(lambda x: m.forward(x).sum(), np.zeros_like, ARRAY, raises=False),
    ),
    "numerical_grad": (NumpyNorm, lambda m: jn.numerical_grad(lambda x: m.forward(x).sum(), ARRAY)),
}


def facts_of(item):
    if torch.is_tensor(item):
        hooks = len(item._backward_hooks or ()), len(item._post_accumulate_grad_hooks or ())
        memory = item.dtype, item.data_ptr(), item._version, item.tolist()
        return *memory, hooks, item.requires_grad, item.grad is None or facts_of(item.grad)
    if isinstance(item, torch.Generator):
        return item.get_state().tolist()
    return item.tolist() if isinstance(item, np.ndarray) else None


def reachable(model):
    """Each object that the collector finds, with what it refers to and its numbers."""
    found, waiting = {}, [model, X]
    while waiting:
        if id(item := waiting.pop()) not in found and not isinstance(
            item, type | types.FunctionType
        ):
            getattr(item, "__dict__", None)  # Python makes it only when it is asked for
            parts = [] if torch.is_tensor(item) else gc.get_referents(item)
            parts = [*item, *item.values()] if isinstance(item, dict) else parts
            found[id(item)] = [item], list(map(id, parts)), facts_of(item)
            waiting += parts
    return found


def program_settings():
    module = nn.modules.module
    return {
        "random": torch.get_rng_state().tolist(),
        "gradients": (torch.is_grad_enabled(), torch._C._is_multithreading_enabled()),
        "memory": (torch.get_deterministic_debug_mode(), torch.is_autocast_enabled("cpu")),
        "modes": (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
        "dual level": torch.autograd.forward_ad._current_level,
        "hooks": len(module._global_forward_pre_hooks),
        "methods": [dict(vars(kind)) for kind in (*torch.autograd.Function.__mro__, nn.Parameter)],
        "compiler": "torch._dynamo" in sys.modules and torch._dynamo.eval_frame._stance.stance,
        "others": (jax.config.jax_enable_x64, np.geterr(), list(warnings.filters)),
        "log": logging.getLogger("jax._src.callback").disabled,
    }


class Countdown:
    """Raises at its last call."""

    def __init__(self, error, count):
        self.error, self.left = error, count

    def __call__(self, frame=None, event="call", _=None):
        """As a profiler, it counts the events at which Python may handle a signal."""
        if event in ("call", "c_return"):
            self.left -= 1
            if self.left == 0:
                raise self.error


def run(name, error, count):
    """Check a new model, with an error at some point. It gives how many such points went by."""
    make, check = CHECKS[name]
    model, countdown = make(), Countdown(error, count)
    is_interrupt = error is KeyboardInterrupt
    model.fault = model.fault if is_interrupt else lambda: countdown()
    before, set_before = reachable(model), program_settings()
    try:
        with suppress(Exception if count else ()):
            sys.setprofile(countdown if is_interrupt else None)
            check(model)
            sys.setprofile(None)
    except KeyboardInterrupt as caught:
        kept = caught  # as a prompt keeps it, with all its frames
        assert program_settings() == set_before, kept
    finally:
        sys.setprofile(None)
    after = reachable(model)
    assert [a[0] for key, a in before.items() if a[1:] != after.get(key, [None])[1:]] == []
    assert program_settings() == set_before
    return count - countdown.left


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("error", [KeyboardInterrupt, ArithmeticError])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.ci] * (name not in ("closure", "check_rule")))
        for name in CHECKS
    ],
)
def test_a_check_leaves_everything_as_it_was_wherever_it_is_stopped(name, error):
    make, check = CHECKS[name]
    check(make())  # so that no import is interrupted
    total = run(name, error, 0)

    @settings(max_examples=12 if error is KeyboardInterrupt else 3)
    @given(st.randoms(use_true_random=True))
    def stopped_somewhere(random):
        for count in total ** random.random(), total * random.random() ** 3:
            run(name, error, 1 + int(count))

    stopped_somewhere()
