"""What a check costs on kernels at their real size, and on Triton kernels in the interpreter."""

import multiprocessing
import os
import resource
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn import functional

import jaxnet as jn
from experiments import style
from jaxnet.check.uses.judge import with_uses

SHORTEST_PASS = 0.1
"""A pass counts as at least so many seconds."""

FAULTS: dict[str, Callable[[Any], Any]] = {
    "none": lambda dx: dx,
    "times 1.1": lambda dx: 1.1 * dx,
    "last rows": lambda dx: dx * _but_last_rows(dx),
}
"""What may happen to the first argument's gradient."""


class Kernel(NamedTuple):
    """A function with a rule of its own, a plain twin of it, and their arguments."""

    function: Callable[..., Any]
    plain: Callable[..., Any]
    args: tuple[Any, ...]


def rms_norm() -> Kernel:
    """4096 × 4096 in bfloat16, computed in float32."""

    def plain(x: Any, gain: Any) -> Any:
        return functional.rms_norm(x.float(), x.shape[-1:], gain.float(), 1e-6).to(x.dtype)

    class Norm(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(ctx: Any, x: Any, gain: Any) -> Any:
            ctx.save_for_backward(x, gain)
            return plain(x, gain)

        @staticmethod
        def backward(ctx: Any, dy: Any) -> Any:
            x, gain = (a.float() for a in ctx.saved_tensors)
            scale = (x.square().mean(1, keepdim=True) + 1e-6).rsqrt()
            unit, weighted = x * scale, dy * gain
            dx = scale * (weighted - unit * (weighted * unit).mean(1, keepdim=True))
            return dx.to(dy.dtype), (dy * unit).sum(0).to(dy.dtype)

    gain = (1 + torch.randn(4096) / 5).bfloat16().requires_grad_()
    return Kernel(Norm.apply, plain, (_normal(4096, 4096), gain))


def attention() -> Kernel:
    """Four causal heads at length 2,048, in bfloat16 only."""

    def fused(q: Any, k: Any, v: Any) -> Any:
        if q.dtype != torch.bfloat16:
            raise TypeError(f"q has dtype {q.dtype}, expected bfloat16")
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    def plain(q: Any, k: Any, v: Any) -> Any:
        future = torch.full((2048, 2048), -torch.inf).triu(1)
        return ((q @ k.mT).float() / 8 + future).softmax(-1).to(v.dtype) @ v

    return Kernel(fused, plain, tuple(_normal(1, 4, 2048, 64) for _ in range(3)))


def jax_swiglu() -> Kernel:
    """1024 × 8192 in bfloat16, with a `custom_vjp`."""

    def plain(gate: Any, up: Any) -> Any:
        wide = gate.astype(jnp.float32)
        return (wide / (1 + jnp.exp(-wide)) * up).astype(gate.dtype)

    def backward(saved: Any, dy: Any) -> Any:
        gate = saved[0].astype(jnp.float32)
        on = jax.nn.sigmoid(gate)
        slopes = saved[1] * (on + gate * on * (1 - on)), gate * on
        return tuple((dy * slope).astype(dy.dtype) for slope in slopes)

    fused = jax.custom_vjp(plain)
    fused.defvjp(lambda *args: (plain(*args), args), backward)
    args = jax.random.normal(jax.random.key(0), (2, 1024, 8192), jnp.bfloat16)
    return Kernel(fused, plain, tuple(args))


def liger_kl_divergence() -> Kernel:
    """Liger's Triton kernel for a scalar loss, 64 × 4096 in float32."""
    from liger_kernel.ops.kl_div import LigerKLDivLossFunction

    predicted, target = torch.randn(2, 64, 4096).log_softmax(-1)
    return Kernel(
        lambda p: LigerKLDivLossFunction.apply(p, target, "batchmean", True, 1e-10),
        lambda p: functional.kl_div(p, target.to(p.dtype), reduction="batchmean", log_target=True),
        (predicted.clone().requires_grad_(),),
    )


def liger_softmax() -> Kernel:
    """Liger's Triton kernel, 64 × 2048 in float32."""
    from liger_kernel.ops.softmax import LigerSoftmaxFunction

    args = (_normal(64, 2048, dtype=torch.float32),)
    return Kernel(LigerSoftmaxFunction.apply, lambda x: x.softmax(-1), args)


LARGE, TRITON = (rms_norm, attention, jax_swiglu), (liger_kl_divergence, liger_softmax)


def score(kernels: tuple[Callable[[], Kernel], ...]) -> None:
    """Print the verdict and the cost of each check. Each has a process of its own."""
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
    cases = [(k, fault, ref) for k in kernels for ref in (True, False) for fault in FAULTS]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        rows = list(pool.map(_measure, *zip(*cases, strict=True)))
    columns = ["kernel", "reference", "fault", "verdict", "s", "passes", "+ uses", "GB", "to NumPy"]
    style.table(columns, rows)


@contextmanager
def copies_to_numpy() -> Iterator[list[int]]:
    """The size in bytes of each tensor and JAX array that is handed to NumPy meanwhile."""
    sizes: list[int] = []

    def counted(convert: Callable[..., Any], array: Any, *args: Any, **options: Any) -> Any:
        if isinstance(array, torch.Tensor | jax.Array) and not isinstance(array, jax.core.Tracer):
            sizes.append(array.nbytes)
        return convert(array, *args, **options)

    with ExitStack() as stack:
        for owner, name in (np, "asarray"), (np, "array"), (torch.Tensor, "numpy"):
            watched = partial(counted, getattr(owner, name))
            stack.enter_context(
                mock.patch.object(owner, name, lambda *a, f=watched, **k: f(*a, **k))
            )
        yield sizes


def _measure(build: Callable[[], Kernel], fault: str, has_reference: bool) -> list[object]:
    torch.manual_seed(0)
    function, plain, args = build()
    one_pass = max(_time_of_pass(function, args), _time_of_pass(plain, args), SHORTEST_PASS)
    spoil = _identity_with(FAULTS[fault], args[0])
    checked = function if fault == "none" else lambda x, *rest: function(spoil(x), *rest)
    with copies_to_numpy() as sizes, _time_in_uses() as in_uses:
        began = time.perf_counter()
        report = jn.check_vjp(
            checked, *args, reference=plain if has_reference else None, raises=False
        )
        seconds = time.perf_counter() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    passes = (round(part / one_pass) for part in (seconds - sum(in_uses), sum(in_uses)))
    costs = f"{seconds:.1f}", *passes, f"{peak:.1f}", sum(sizes)
    return [build.__name__, "yes" if has_reference else "no", fault, report.verdict, *costs]


@contextmanager
def _time_in_uses() -> Iterator[list[float]]:
    """The seconds that checks spend meanwhile on the uses after the plain one."""
    spent: list[float] = []

    def timed(*args: Any) -> Any:
        began = time.perf_counter()
        rows = with_uses(*args)
        spent.append(time.perf_counter() - began)
        return rows

    with mock.patch("jaxnet.check.engine.with_uses", timed):
        yield spent


def _time_of_pass(f: Callable[..., Any], args: tuple[Any, ...]) -> float:
    """Of one forward and one backward, once compiled."""

    def in_jax(*args: Any) -> Any:
        y, back = jax.vjp(f, *args)
        return y, back(y)

    def in_torch(*args: Any) -> Any:
        y = f(*(a.clone() for a in args))
        return torch.autograd.grad(y, args, torch.ones_like(y))

    run, times = in_torch if torch.is_tensor(args[0]) else jax.jit(in_jax), []
    for _ in range(3):
        began = time.perf_counter()
        jax.block_until_ready(run(*args))
        times.append(time.perf_counter() - began)
    return min(times)


def _identity_with(fault: Callable[[Any], Any], like: Any) -> Callable[[Any], Any]:
    if isinstance(like, jax.Array):
        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, dy: (fault(dy),))
        return identity

    def hooked(x: Any) -> Any:
        x.register_hook(fault)
        return x

    return hooked


def _but_last_rows(like: Any) -> Any:
    """Ones, and zeros for the last 1/64 of the rows."""
    rows = np.prod(like.shape[:-1])
    places = (torch if torch.is_tensor(like) else jnp).arange(rows)
    return (places < rows - rows // 64).reshape(*like.shape[:-1], 1)


def _normal(*shape: int, dtype: Any = torch.bfloat16) -> Any:
    return torch.randn(shape).to(dtype).requires_grad_()
