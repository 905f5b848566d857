"""Convolution, whose two gradients are convolutions too."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxnet.core.layer import Mode, Params, checked, parameter_dtype
from jaxnet.core.trees import widen
from jaxnet.core.validate import require_count
from jaxnet.layers.initializers import HE_UNIFORM, Initializer, two_keys, zeros
from jaxnet.layers.windows import (
    ImageLayer,
    Padding,
    Size,
    Slide,
    pair,
    settle_padding,
    settle_sizes,
    slide_over,
)


@dataclass(frozen=True)
class Conv(ImageLayer):
    """y[i] = Σₐ x[i·s + a·d]·w[a] + b along both axes, for stride s and dilation d.

    So dw[a] = Σᵢ x[i·s + a·d]ᵀ·dy[i], which slides dy over x with s and d exchanged, and
    db = Σ dy. Each dy[i]·w[a]ᵀ goes to dx[i·s + a·d], which slides the flipped kernel over dy
    spread s apart.

    Images are `(batch, height, width, channels)` and `w` is `(kh, kw, channels, features)`.
    Padding is zeros.
    """

    features: int
    kernel: Size
    _: KW_ONLY
    stride: Size = 1
    padding: Padding = "SAME"
    dilation: Size = 1
    bias: bool = True
    w_init: Initializer = HE_UNIFORM
    b_init: Initializer = zeros

    def __post_init__(self) -> None:
        require_count("Conv: features", self.features)
        settle_sizes(self, "kernel", "stride", "dilation")
        settle_padding(self, self.padding)

    def slides(self, shape: tuple[int, ...]) -> tuple[Slide, Slide]:
        """How the kernel moves down and across images of `shape`."""
        return slide_over(self, shape, self.kernel, self.stride, self.padding, self.dilation)

    def check_input(self, x: Array) -> None:
        super().check_input(x)
        self.slides(x.shape)

    def init(self, key: Array, x: Array) -> Params:
        x = checked(self, x)
        w_key, b_key = two_keys(key)
        dtype = parameter_dtype(x)
        params = {"w": self.w_init(w_key, (*pair(self.kernel), x.shape[-1], self.features), dtype)}
        if self.bias:
            params["b"] = self.b_init(b_key, (self.features,), dtype)
        return params

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Array]:
        y = _correlate(
            x,
            params["w"],
            ("NHWC", "HWIO", "NHWC"),
            window_strides=self.stride,
            padding=[(s.before, s.after) for s in self.slides(x.shape)],
            rhs_dilation=self.dilation,
        )
        return (y + jnp.broadcast_to(params["b"], y.shape) if self.bias else y), x

    def backward(self, params: Params, saved: Array, dy: Array) -> tuple[Params, Array]:
        x, slides = saved, self.slides(saved.shape)
        dw = _correlate(
            x,
            dy,
            ("CHWN", "IHWO", "HWNC"),  # the sum runs over examples in place of channels
            window_strides=self.dilation,
            padding=[(s.before, s.overhang) for s in slides],
            rhs_dilation=self.stride,
        )
        dx = _correlate(
            dy,
            params["w"][::-1, ::-1],
            ("NHWC", "HWOI", "NHWC"),  # the sum runs over features
            window_strides=(1, 1),
            padding=[(s.span - 1 - s.before, s.span - 1 - s.overhang) for s in slides],
            lhs_dilation=self.stride,
            rhs_dilation=self.dilation,
        )
        return ({"w": dw, "b": widen(dy).sum((0, 1, 2))} if self.bias else {"w": dw}), dx


def _correlate(images: Array, kernel: Array, axes: tuple[str, str, str], **window: Any) -> Array:
    """XLA's convolution. `axes` labels the axes of the images, the kernel and the result."""
    convolve: Callable[..., Array] = partial(lax.conv_general_dilated, **window)
    usual = ("NHWC", "HWIO", "NHWC")

    def in_usual_order(images: Array, kernel: Array) -> Array:
        # Inside a loop, XLA's CPU backend runs any other order many times slower.
        images = jnp.einsum(f"{axes[0]}->{usual[0]}", images)
        kernel = jnp.einsum(f"{axes[1]}->{usual[1]}", kernel)
        result = convolve(images, kernel, dimension_numbers=usual)
        return jnp.einsum(f"{usual[2]}->{axes[2]}", result)

    dtype = jnp.result_type(images, kernel)
    return lax.platform_dependent(  # type: ignore[no-any-return]
        images.astype(dtype),
        kernel.astype(dtype),
        cpu=in_usual_order,
        default=partial(convolve, dimension_numbers=axes),
    )
