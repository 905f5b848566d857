"""One parameter in two places."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxnet.core.chain import Chain, links
from jaxnet.core.layer import Layer, LayerError, Mode, Params
from jaxnet.core.trees import Tree, mismatch


class Tie(NamedTuple):
    """The parameter at the path `copy` is the one at the path `source`, or its transpose."""

    copy: str
    source: str
    transpose: bool

    def turned(self, tree: Params) -> Params:
        """A source as its copy, or a copy's gradient as its source's."""
        return jax.tree.map(jnp.matrix_transpose, tree) if self.transpose else tree


@dataclass(frozen=True)
class Tied(Chain):
    """A chain that stores some parameters once and uses them twice. `tie` makes one.

    Each use adds its own term to the gradient, so the source's is the sum of the two.
    """

    ties: tuple[Tie, ...]

    def init(self, key: Array, x: Tree) -> Params:
        params = super().init(key, x)
        for tie in self.ties:
            copy, source = self._at(params, tie.copy), self._at(params, tie.source)
            if tie.transpose and any(leaf.ndim < 2 for leaf in jax.tree.leaves(source)):
                raise LayerError(
                    self, f"{tie.source} holds a vector, expected matrices to transpose"
                )
            if problem := mismatch(tie.copy, copy, tie.turned(source)):
                turned = "the transpose of " * tie.transpose
                raise LayerError(self, f"{problem} like {turned}{tie.source}, which it is tied to")
            params = _with(params, tie.copy, None)
        return params

    def forward(self, params: Params, x: Tree, mode: Mode) -> tuple[Tree, Any]:
        return super().forward(self._with_copies(params), x, mode)

    def backward(self, params: Params, saved: Any, dy: Tree) -> tuple[Params, Tree]:
        dparams, dx = super().backward(self._with_copies(params), saved, dy)
        for tie in self.ties:
            terms = self._at(dparams, tie.source), tie.turned(self._at(dparams, tie.copy))
            dparams = _with(dparams, tie.source, jax.tree.map(jnp.add, *terms))
            dparams = _with(dparams, tie.copy, None)
        return dparams, dx

    def init_state(self, params: Params) -> Tree:
        self.check_params(params, None)
        return super().init_state(self._with_copies(params))

    def _with_copies(self, params: Params) -> Params:
        for tie in reversed(self.ties):
            if tie.copy in _paths(params):
                raise LayerError(self, f"params has {tie.copy}, expected it in {tie.source} alone")
            params = _with(params, tie.copy, tie.turned(self._at(params, tie.source)))
        return params

    def _at(self, params: Params, path: str) -> Params:
        if path not in (found := _paths(params)):
            raise LayerError(self, f"there is no parameter {path!r}, expected one of {list(found)}")
        return found[path]


def tie(net: Layer, copy: str, *, to: str, transpose: bool = False) -> Tied:
    """`net` with the parameter at the path `copy` replaced by the one at the path `to`.

    A path is like `"dense_1/w"`, or `"dense_1"` for all of a layer's parameters. Only `to` is
    stored, so it is trained and decayed once. Tie the result again for more ties.
    """
    for name, path in (("copy", copy), ("to", to)):
        if not isinstance(path, str):
            raise TypeError(f"tie: {name} is {path!r}, expected a path such as 'dense_0/w'")
    if f"{copy}/".startswith(f"{to}/") or to.startswith(f"{copy}/"):
        raise ValueError(f"tie: got {copy!r} and {to!r}, expected two separate parameters")
    new = Tie(copy, to, bool(transpose))
    if type(net) is Tied:
        for old in net.ties:
            if any(f"{path}/".startswith(f"{old.copy}/") for path in (copy, to)):
                raise ValueError(f"tie: {old.copy!r} is not stored, so name {old.source!r} for it")
        return Tied(net.children, (*net.ties, new))
    return Tied(links("tie", net), (new,))


def _paths(params: Params) -> dict[str, Params]:
    """Every branch and leaf of `params`, by its path."""
    found: dict[str, Params] = {}
    for name, branch in params.items() if isinstance(params, Mapping) else ():
        found |= {name: branch} | {f"{name}/{path}": tree for path, tree in _paths(branch).items()}
    return found


def _with(params: Params, path: str, tree: Params) -> Params:
    """`params` with `tree` at `path`. None removes what is there, and any dict left empty."""
    name, _, rest = path.partition("/")
    if rest:
        tree = _with(params.get(name, {}), rest, tree) or None
    return {key: branch for key, branch in {**params, name: tree}.items() if branch is not None}
