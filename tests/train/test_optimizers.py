"""Each optax optimiser works as its docs say, or is refused at `init`."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import jaxnet as jn
from tests.train.problems import KEY, LINE, LINE_PARAMS, SGD, X, Y, assert_close, line_step


def loss(params, x=X, y=Y):
    return ((x @ params["w"] + params["b"] - y) ** 2).mean()


def train(optimizer, epochs=5, batch_size=None, objective=LINE, data=(X, Y), **options):
    descent = jn.Descent(objective, optimizer, batch_size=batch_size)
    return jn.fit(descent, descent.init(LINE_PARAMS, KEY), data, epochs=epochs, **options)


def by_the_docs(optimizer, extras=lambda params: {}, steps=5, grad=jax.grad(loss)):  # noqa: B008
    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(grad(params), state, params, **extras(params))
        return optax.apply_updates(params, updates), state

    params = jax.tree.map(jnp.asarray, LINE_PARAMS)
    state = optimizer.init(params)
    for _ in range(steps):
        params, state = step(params, state)
    return params, state


def everything(params):
    return {"value": loss(params), "grad": jax.grad(loss)(params), "value_fn": loss}


ORDINARY = {
    name: make
    for module in (optax, contrib)
    for name, make in vars(module).items()
    if inspect.isfunction(make)
    and "learning_rate" in inspect.signature(make).parameters
    and not name.startswith(("_", "scale_by"))
    and name not in ("dpsgd", "schedule_free", "sophia")
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ORDINARY)
def test_every_named_optimiser_takes_the_steps_of_a_plain_loop(name):
    optimizer = ORDINARY[name](learning_rate=0.05)
    expected, _ = by_the_docs(optax.with_extra_args_support(optimizer), everything)
    assert_close(train(optimizer)[0].params, expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.polyak_sgd(),
        optax.flatten(optax.adam(0.1)),
        optax.inject_hyperparams(optax.adam)(0.1),
        optax.chain(optax.apply_every(2), optax.ema(0.5), SGD),
        optax.chain(SGD, optax.scale_by_backtracking_linesearch(5)),
        optax.partition({"a": SGD, "b": optax.set_to_zero()}, {"w": "a", "b": "b"}),
        optax.selective_transform(SGD, freeze_mask={"w": False, "b": True}),
        contrib.mechanize(optax.adam(1.0)),
        contrib.split_real_and_imaginary(optax.adam(0.1)),
        optax.chain(SGD, contrib.reduce_on_plateau(patience=1, rtol=0.9)),
    ],
)
def test_every_wrapper_takes_the_steps_of_a_plain_loop(optimizer):
    expected, _ = by_the_docs(optax.with_extra_args_support(optimizer), everything)
    assert_close(train(optimizer)[0].params, expected, 1e-4)


def test_schedule_free_is_evaluated_at_its_average():
    inner = contrib.schedule_free_sgd(0.3)
    params, state = by_the_docs(inner)
    average = contrib.schedule_free_eval_params(state, params)
    run, history = train(optax.chain(optax.clip(99), inner), validation=(X, Y))
    assert abs(loss(average) / loss(params) - 1) > 0.05
    assert_close((run.params, run.eval_params), (params, average))
    assert_close([history.validation_loss[-1], jn.evaluate(LINE, run, (X, Y))], [loss(average)] * 2)
    assert_close(jn.predict(LINE.net, run, X), X @ average["w"] + average["b"])


def test_lookahead_trains_the_fast_parameters_and_evaluates_the_slow():
    fast = slow = LINE_PARAMS
    for step in range(1, 6):
        fast, _ = line_step(fast, X, Y, 0.1)
        if step % 3 == 0:
            fast = slow = jax.tree.map(lambda a, b: (a + b) / 2, fast, slow)
    run, _ = train(optax.lookahead(SGD, 3, 0.5))
    assert_close((run.params, run.eval_params), (fast, slow))


@pytest.mark.slow
@pytest.mark.parametrize("opaque", [False, True])
def test_sam_steps_from_the_gradient_at_the_worst_point_nearby(opaque):
    params = LINE_PARAMS
    for _ in range(2):
        up = jax.grad(loss)(params)
        worst = optax.tree.add_scale(params, 0.2 / optax.tree.norm(up), up)
        params = optax.tree.add_scale(params, -0.1, jax.grad(loss)(worst))
    adversary = optax.chain(contrib.normalize(), optax.sgd(0.2))
    sam = optax.chain(optax.clip(99), contrib.sam(SGD, adversary, opaque_mode=opaque))
    assert_close(train(sam, 2 if opaque else 5)[0].eval_params, params)


@pytest.mark.slow
def test_sophia_gets_its_curvature_from_the_hand_rules():
    optimizer = contrib.sophia(0.01, update_interval=2, clip_threshold=None, gamma=1.0, eps=0.1)
    expected, _ = by_the_docs(optimizer, lambda params: {"obj_fn": loss})
    assert_close(train(optimizer)[0].params, expected)


@pytest.mark.ci
def test_dpsgd_clips_each_examples_gradient():
    def each(params):
        return jax.vmap(jax.grad(loss), (None, 0, 0))(params, X, Y)

    optimizer = contrib.dpsgd(0.1, 2.0, 0.5, 3)  # the clip, the noise and the seed
    assert_close(train(optimizer)[0].params, by_the_docs(optimizer, grad=each)[0])


@pytest.mark.parametrize(
    "guard",
    [
        optax.apply_if_finite(SGD, 2),
        pytest.param(optax.chain(optax.zero_nans(), SGD), marks=pytest.mark.slow),
        pytest.param(optax.MultiSteps(SGD, 1, True, optax.skip_not_finite), marks=pytest.mark.slow),
    ],
)
def test_a_guard_skips_a_bad_batch_and_leaves_it_out_of_the_history(guard):
    def batches(epoch):
        return [(X, Y), (X * np.nan, Y), (X, Y)]

    run, history = train(guard, 2, data=batches)
    expected, plain = train(SGD, 4)
    assert_close((run.params, history.loss), (expected.params, plain.loss.reshape(2, 2).mean(1)))


@pytest.mark.ci
def test_a_guard_that_gives_up_ends_in_divergence():
    broken = jax.value_and_grad(
        lambda params, batch: jnp.log(-LINE(params, batch)) * params["b"][0]
    )
    with pytest.raises(jn.DivergenceError) as caught:
        train(optax.apply_if_finite(SGD, 2), objective=broken)
    assert caught.value.epoch == 3


@pytest.mark.slow
def test_a_guard_that_skips_every_batch_is_no_success():
    with pytest.raises(ValueError, match=r"data\[0\] holds NaN"):
        train(optax.apply_if_finite(SGD, 999), data=(np.where(X > 2, np.nan, X), Y))


def test_a_plateau_is_judged_by_epochs_or_refused():
    def on_plateau(size):
        return optax.chain(optax.sgd(0.01), contrib.reduce_on_plateau(accumulation_size=size))

    for options in ({"batch_size": 5}, {"data": lambda epoch: [(X, Y)]}):
        with pytest.raises(ValueError, match="accumulation_size"):
            train(on_plateau(1), **options)
    assert optax.tree.get(train(on_plateau(23), 3, batch_size=1)[0].opt_state, "scale") == 1


def needs_a_batch(grads, state, params, *, batch, **_):
    return grads, state


@pytest.mark.parametrize(
    ("optimizer", "state", "message"),
    [
        (optax.chain(optax.clip(1), optax.lookahead(SGD, 2, 0.5)), None, "outermost"),
        (contrib.dpsgd(0.1, 1.0, 1.0, 0), {"mean": X}, "has state"),
        (
            optax.selective_transform(
                contrib.dpsgd(0.1, 1.0, 1.0, 0), freeze_mask={"w": False, "b": True}
            ),
            None,
            "cannot update",
        ),
        (optax.GradientTransformationExtraArgs(lambda _: (), needs_a_batch), None, "'batch'"),
        (optax.stateless(lambda grads, _: jax.tree.map(jnp.sum, grads)), None, "cannot update"),
    ],
)
def test_what_cannot_work_is_refused_at_init(optimizer, state, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jn.Descent(LINE, optimizer, batch_size=5).init(LINE_PARAMS, KEY, state)


@pytest.mark.parametrize("optimizer", [SGD, pytest.param(optax.lbfgs(), marks=pytest.mark.slow)])
def test_complex_parameters_descend(optimizer):
    goal = np.complex64([1 + 2j, -3j])
    objective = jax.value_and_grad(lambda z, batch: ((z - goal) * (z - goal).conj()).real.sum())
    descent = jn.Descent(objective, optimizer, batch_size=None)
    run, _ = jn.fit(descent, descent.init(0 * goal, KEY), X, epochs=80)
    assert_close(run.params, goal)


def test_injected_settings_keep_their_digits_beside_half_precision_parameters():
    params = jax.tree.map(lambda a: jnp.asarray(a, "bfloat16"), LINE_PARAMS)

    def trained(optimizer, **options):
        descent = jn.Descent(LINE, optimizer, batch_size=5)
        return jn.fit(descent, descent.init(params, KEY), (X, Y), epochs=3, **options)[1].loss

    injected = optax.inject_hyperparams(optax.adam)(0.03)
    assert trained(injected) == pytest.approx(trained(optax.adam(0.03)), rel=0.02)

    def halt(run, history):
        run.opt_state.hyperparams["learning_rate"] *= 0

    losses = trained(injected, on_epoch=halt)
    assert losses[2] == pytest.approx(losses[1], rel=2e-3)
