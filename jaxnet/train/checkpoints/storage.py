"""Pytrees to and from files."""

import json
from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from jaxnet.core.columns import Columns
from jaxnet.core.trees import Tree, find, is_array, refill
from jaxnet.core.validate import printable
from jaxnet.train.checkpoints.disk import local_path, write_atomically
from jaxnet.train.checkpoints.file_format import VERSIONS, Contents, decode, digest, encode
from jaxnet.train.devices.mesh import is_key, on_host
from jaxnet.train.errors import CheckpointError
from jaxnet.train.optimizers import evaluation_params, states_by_name
from jaxnet.train.run import Run, in_arrays

T = TypeVar("T")

NOTES = "__fit__/"
"""The start of the names that `fit` adds to a run's. `load` passes over them."""


def save(path: str | PathLike[str], tree: Tree) -> None:
    """Write parameters, a `Run` or any pytree of arrays to one safetensors file.

    A crash or a full disk leaves whatever was at `path` whole.
    """
    tree = _map_runs(lambda run: replace(run, opt_state=in_arrays(run.opt_state)), tree)
    contents, notes = flatten(tree), columns_note(tree)
    version = VERSIONS[-1] if notes else contents.version
    contents = Contents(contents.arrays | notes, contents.keys, version)
    write_atomically(local_path("path", path), encode(contents))


def load(path: str | PathLike[str], like: T) -> T:
    """The tree that `save` or `fit` wrote to `path`.

    Args:
        path: The file.
        like: A tree with the same structure, shapes and dtypes, of arrays or from
            `jax.eval_shape`. Given parameters and a saved `Run`, it loads `run.eval_params`.

    Raises:
        CheckpointError: The file is damaged, foreign or too new, or differs from `like`.
    """
    file = local_path("path", path)
    if file.is_dir():
        inside = _some(sorted(found.name for found in file.glob("*.safetensors")))
        raise IsADirectoryError(
            f"{path} is a folder, expected a file; it holds {printable(inside)}"
        )
    contents = decode(file.read_bytes(), path)
    return _with_columns(unflatten(contents, like, path), contents)  # type: ignore[no-any-return]


def columns_note(tree: Tree) -> dict[str, np.ndarray]:
    """The columns of each run in `tree`, if any has some."""
    columns = [run.columns for run in find(tree, Run)]
    return {f"{NOTES}columns": as_text(columns)} if any(columns) else {}


def stored_columns(contents: Contents) -> list[Columns]:
    """The inverse of `columns_note`."""
    note = contents.arrays.get(f"{NOTES}columns")
    runs = [] if note is None else json.loads(note.tobytes())
    return [tuple((place, tuple(names)) for place, names in run) for run in runs]


def as_text(value: Any) -> np.ndarray:
    """`value` as a note: the bytes of its JSON."""
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def flatten(tree: Tree) -> Contents:
    """The leaves as NumPy arrays, named like `params/dense_0/w`."""
    leaves = _named(tree)
    for name, leaf in leaves.items():
        if not (is_array(leaf) or isinstance(leaf, int | float)):
            raise TypeError(
                f"{printable(name)} is of type {type(leaf).__name__}, expected an array"
            )
    return Contents(
        {name: on_host(leaf) for name, leaf in leaves.items()},
        {name: str(jax.random.key_impl(leaf)) for name, leaf in leaves.items() if is_key(leaf)},
    )


def unflatten(contents: Contents, like: T, source: object) -> T:
    """`contents` in the structure of `like`. Errors call the file `source`."""
    wanted = _named(like)
    held = {name for name in contents.arrays if not name.startswith(NOTES)}
    inside = {f"params/{name}": leaf for name, leaf in wanted.items()}
    inside = {"params": like} if jax.tree_util.all_leaves([like]) else inside
    if inside.keys() & held and not wanted.keys() & held:
        contents = replace(contents, arrays=contents.arrays | _eval_params(contents.arrays))
        wanted, held = inside, set(filter(_is_parameter, held))
    if missing := [name for name in wanted if name not in held]:
        raise CheckpointError(f"{source} lacks {_some(missing)}; it holds {_some(sorted(held))}")
    if extra := sorted(held - wanted.keys()):
        raise CheckpointError(f"{source} holds {_some(extra)}, which `like` lacks")
    leaves = [
        _restore(contents.arrays[name], contents.keys.get(name), leaf, f"{name} in {source}")
        for name, leaf in wanted.items()
    ]
    return refill(like, leaves)  # type: ignore[no-any-return]


def tree_digest(tree: Tree) -> np.ndarray:
    """The digest of the arrays as JAX sees them, so NumPy's float64 may equal JAX's float32."""
    return np.frombuffer(digest(flatten(tree).arrays, jax.dtypes.canonicalize_dtype), np.uint8)


def _with_columns(tree: Tree, contents: Contents) -> Tree:
    saved = iter(stored_columns(contents))
    return _map_runs(lambda run: replace(run, columns=next(saved, ())), tree)


def _map_runs(f: Callable[[Run], Run], tree: Tree) -> Tree:
    def is_run(node: Any) -> bool:
        return isinstance(node, Run)

    return jax.tree.map(lambda node: f(node) if is_run(node) else node, tree, is_leaf=is_run)


def _eval_params(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A stored run's `eval_params`, under the names of its parameters."""
    params = {n.removeprefix("params"): a for n, a in arrays.items() if _is_parameter(n)}
    state = {n: a for n, a in arrays.items() if n.startswith("opt_state/")}
    found = evaluation_params(states_by_name(state, params), params)
    return {f"params{name}": np.asarray(array) for name, array in found.items()}


def _is_parameter(name: str) -> bool:
    return name.partition("/")[0] == "params"


def _named(tree: Tree) -> dict[str, Any]:
    leaves = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = keystr(path, simple=True, separator="/") or "value"
        if name in leaves or name == "__metadata__" or name.startswith(NOTES):
            raise ValueError(f"the leaf at {keystr(path)} would be named {name!r}, which is taken")
        leaves[name] = leaf
    return leaves


def _restore(array: np.ndarray, generator: str | None, like: Any, where: str) -> Any:
    """`array` as the kind of thing that `like` is: a number, a NumPy or JAX array, or a key."""
    value: Any = array
    if generator is not None:
        try:
            value = jax.random.wrap_key_data(jnp.asarray(array), impl=generator)
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"{where} is no key that this JAX knows: {error}") from None
    expected = like if hasattr(like, "dtype") else np.asarray(like)
    if isinstance(like, float) and array.dtype.kind == "f":
        expected = expected.astype(array.dtype)  # a Python float has no width of its own
    if value.shape != expected.shape:
        raise CheckpointError(f"{where} has shape {value.shape}, expected {expected.shape}")
    if value.dtype.name != expected.dtype.name:
        raise CheckpointError(f"{where} has dtype {value.dtype}, expected {expected.dtype}")
    if not isinstance(like, jax.Array | jax.ShapeDtypeStruct):
        return value if is_array(like) else value.item()
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        raise CheckpointError(f"{where} has dtype {array.dtype}, which needs jax.enable_x64(True)")
    return jnp.asarray(value)


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return (", ".join(names[:5]) or "nothing") + more
