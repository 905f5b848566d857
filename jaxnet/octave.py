"""Dense layers as Octave and MATLAB code keeps them: `Theta` matrices, and one long vector.

A `Theta` has shape `(out, in + 1)`, with the bias in its first column. The vector is
`[Theta1(:); Theta2(:); ...]`, column by column. Gradients convert just as parameters do.

NumPy arrays stay NumPy arrays, so float64 loses no digit on the way; JAX arrays work under `jit`.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.core.layer import Layer, Params, require_layer, stood_for, walk
from jaxnet.core.trees import is_array
from jaxnet.layers.dense import Dense

__all__ = ["from_thetas", "roll", "to_thetas", "unroll"]


def to_thetas(params: Params, net: Layer | None = None) -> list[Any]:
    """One `Theta` for each dense layer in `params`, from the input to the output.

    Numbered names such as `dense_2` and `dense_10` give the order. Other names cannot, because
    JAX sorts the keys of a dict, so pass the network too.
    """
    layers = _dense_params(params, (), numbered=net is None)
    paths = list(layers) if net is None else _dense_paths(net)
    if set(paths) != set(layers):
        came, due = (["/".join(path) for path in side] for side in (layers, paths))
        raise ValueError(f"params has the layers {came}, but the network's dense layers are {due}")
    return [_joined([layers[path]["b"][:, None], layers[path]["w"].T], axis=1) for path in paths]


def from_thetas(thetas: Any, net: Layer | None = None) -> Params:
    """Parameters named `dense_0`, `dense_1`…, or after the dense layers of `net`.

    `thetas` is a list of matrices, or what `scipy.io.loadmat` gives: a cell array, or a dict
    with `Theta1`, `Theta2`… among its keys.
    """
    matrices = _matrices(thetas)
    for number, (before, theta) in enumerate(pairwise(matrices), 2):
        if theta.shape[1] != len(before) + 1:
            raise ValueError(
                f"Theta{number} has shape {theta.shape}, expected {len(before) + 1} columns: "
                f"the bias, and one for each row of Theta{number - 1}"
            )
    paths = [(f"dense_{i}",) for i in range(len(matrices))] if net is None else _dense_paths(net)
    if len(paths) != len(matrices):
        raise ValueError(f"got {len(matrices)} matrices, expected {len(paths)}, one a dense layer")
    params: Params = {}
    for path, theta in zip(paths, matrices, strict=True):
        place = params
        for name in path:
            place = place.setdefault(name, {})
        place.update(w=theta[:, 1:].T.copy(), b=theta[:, 0].copy())
    return params


def unroll(thetas: Any) -> Any:
    """The matrices as one flat vector, column by column. It takes what `from_thetas` takes."""
    return _joined([theta.T.reshape(-1) for theta in _matrices(thetas)], axis=0)


def roll(vector: Any, shapes: Iterable[Sequence[int]]) -> list[Any]:
    """The matrices of these `shapes` that `unroll` made `vector` from: flat, a row or a column."""
    vector, sizes = _floats(vector), [_size(shape) for shape in shapes]
    if vector.size != max(vector.shape, default=0):
        raise ValueError(f"vector has shape {vector.shape}, expected one row or one column")
    ends = np.cumsum([0, *(rows * columns for rows, columns in sizes)]).tolist()
    if vector.size != ends[-1]:
        raise ValueError(f"vector has {vector.size} entries, expected {ends[-1]} for {sizes}")
    return [
        vector.reshape(-1)[start:end].reshape(columns, rows).T.copy()
        for (start, end), (rows, columns) in zip(pairwise(ends), sizes, strict=True)
    ]


def _dense_params(params: Params, path: tuple[str, ...], numbered: bool) -> dict[Any, Params]:
    """Each layer's `w` and `b` by its path. If `numbered`, they come in their names' order."""
    nested = isinstance(params, Mapping) and all(isinstance(p, Mapping) for p in params.values())
    if not (nested and params):
        if not isinstance(params, Mapping) or set(params) != {"w", "b"} or params["w"].ndim != 2:
            raise ValueError(
                f"{'/'.join(path) or 'params'} holds {jax.tree.map(np.shape, params)}, "
                "expected a dense layer's matrix w and bias b"
            )
        return {path: params}
    layers: dict[Any, Params] = {}
    for name in _by_number(list(params)) if numbered else params:
        layers |= _dense_params(params[name], (*path, name), numbered)
    return layers


def _by_number(names: list[str]) -> list[str]:
    stems = [name.rstrip("0123456789") for name in names]
    if len(names) > 1 and (len(set(stems)) > 1 or stems[0] in names):
        raise ValueError(
            f"the names {names} do not give the layers' order: call to_thetas(params, net)"
        )
    return sorted(names, key=lambda name: int(name.removeprefix(stems[0]) or 0))


def _dense_paths(net: Layer) -> list[tuple[str, ...]]:
    require_layer("net", net)
    paths = [path for path, layer in walk(net).items() if isinstance(stood_for(layer), Dense)]
    return [tuple(filter(None, path.split("/"))) for path in paths]


def _matrices(thetas: Any) -> list[Any]:
    if isinstance(thetas, Mapping):
        count = sum(bool(re.fullmatch(r"Theta\d+", name)) for name in thetas)
        names = [f"Theta{number + 1}" for number in range(max(count, 1))]
        if missing := [name for name in names if name not in thetas]:
            raise ValueError(f"thetas has the keys {list(thetas)}, expected {missing[0]} too")
        thetas = [thetas[name] for name in names]
    elif is_array(thetas):
        if thetas.dtype != object:
            raise TypeError(
                f"thetas is one array of shape {thetas.shape}, expected a list of matrices; "
                "roll makes one from a vector"
            )
        thetas = thetas.ravel("F")
    # `loadmat(squeeze_me=True)` flattens the matrix of a layer with one unit.
    matrices = [theta[None] if theta.ndim == 1 else theta for theta in map(_floats, thetas)]
    if not matrices:
        raise ValueError("thetas is empty, expected at least one matrix")
    for number, theta in enumerate(matrices, 1):
        if theta.ndim != 2 or theta.shape[1] < 2:
            raise ValueError(f"Theta{number} has shape {theta.shape}, expected (out, in + 1)")
    return matrices


def _size(shape: Any) -> tuple[int, int]:
    """A shape as two ints. Octave's `size` gives a row of floats."""
    size = np.ravel(shape)
    if size.size != 2 or (size < 1).any() or (size % 1).any():
        raise ValueError(f"shapes holds {shape!r}, expected pairs such as (out, in + 1)")
    return int(size[0]), int(size[1])


def _floats(values: Any) -> Any:
    """MATLAB saves whole numbers as small integers, and `loadmat` leaves them so."""
    array = values if isinstance(values, jax.Array) else np.asarray(values)
    return array if jnp.issubdtype(array.dtype, jnp.inexact) else array.astype(float)


def _joined(arrays: list[Any], axis: int) -> Any:
    on_device = any(isinstance(array, jax.Array) for array in arrays)
    return jnp.concatenate(arrays, axis) if on_device else np.concatenate(arrays, axis)
