import chex
import jax
import numpy as np
import pytest

import jaxnet as jn

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
NET = jn.chain(("block", jn.chain(jn.Dense(3), jn.Tanh())), jn.Dense(3), ("head", jn.Dense(3)))


def expected(params, activation):
    first, second, head = jax.device_get(
        (params["block"]["dense_0"], params["dense_0"], params["head"])
    )
    hidden = activation(X @ first["w"] + first["b"])
    return (hidden @ second["w"] + second["b"]) @ head["w"] + head["b"]


def test_children_are_named_and_applied_in_order():
    params = NET.init(KEY, X)
    assert list(params) == ["block", "dense_0", "head"]
    assert list(params["block"]) == ["dense_0"]
    np.testing.assert_allclose(NET(params, X), expected(params, np.tanh), atol=1e-5)


def test_replace_swaps_one_nested_child_and_keeps_the_parameters():
    params, swapped = NET.init(KEY, X), NET.replace(**{"block/tanh_0": jn.Relu()})
    np.testing.assert_allclose(swapped(params, X), expected(params, lambda z: z.clip(0)), atol=1e-5)
    assert swapped != NET
    restored = swapped.replace(**{"block/tanh_0": jn.Tanh()})
    assert (restored, hash(restored)) == (NET, hash(NET))


def test_adding_a_layer_leaves_the_others_weights_alone():
    short = jn.chain(jn.Dense(3), jn.Dense(3)).init(KEY, X)
    long = jn.chain(("new", jn.Dense(3)), jn.Dense(3), jn.Relu(), jn.Dense(3)).init(KEY, X)
    chex.assert_trees_all_equal(short, {name: long[name] for name in short})
    assert not np.allclose(short["dense_0"]["w"], short["dense_1"]["w"])


def test_an_empty_chain_is_the_identity():
    np.testing.assert_array_equal(jn.chain()({}, X), X)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: jn.chain(jn.Dense(3), jn.Relu), "argument 1 of chain .* instance"),
        (lambda: jn.chain([jn.Dense(3), jn.Relu(), jn.Dense(3)]), "argument 0 of chain"),
        (lambda: jn.chain(("relu_0", jn.Tanh()), jn.Relu()), "two layers are named 'relu_0'"),
        (lambda: jn.chain(("a/b", jn.Tanh())), "without '/'"),
        (lambda: NET.replace(tanh_0=jn.Relu()), "no layer 'tanh_0'.*block/tanh_0"),
        (lambda: NET.replace(head=np.tanh), "head is"),
        (lambda: NET({"params": {"w": X}}, X), r"params has \['params'\]"),
        (lambda: NET(X, {}), "expected a dict"),
        (lambda: NET({}, X), "layer block/dense_0 .*got nothing"),
        (lambda: NET.init(KEY, X.astype(np.uint8)), "layer block/dense_0 .*uint8"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
