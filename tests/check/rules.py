"""What the checker's tests build their rules from."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxnet as jn


def with_rule(forward, backward):
    f = jax.custom_vjp(lambda *args: forward(*args))
    f.defvjp(lambda *args: (forward(*args), args), lambda args, g: backward(g, *args))
    return f


def normal(*shape, dtype=jnp.float32, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), dtype)


def report(f, *args, **options):
    return jn.check_vjp(f, *args, raises=False, **options)


def row(f, *args, **options):
    return report(f, *args, **options).rows[-1]


def aligned_twos(count):
    """Arrays that are large and aligned enough for compiled code to read them in place."""
    memory = np.full(count * 5008 + 16, 2, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :][: count * 5008].reshape(count, -1)[:, :5000]
