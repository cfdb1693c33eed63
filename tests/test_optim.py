import random

import chex
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import haiku_aux as hka
from haiku_aux import optim, where
from tests.models import (
    TOKENS,
    Block,
    assert_identical,
    describe,
    flat,
    hand_stack,
    like,
    normal,
    ordered,
    transparent_stack,
)
from tests.situations import layer

X = normal(2, 3)
HEAD = where(path="head/*")
SMALL = describe(lambda x: hk.Linear(2, name="head")(hk.layer_stack(3, name="s")(layer)(x)), X)


def run(tx, params, grads, steps=3):
    """The parameters after some steps whose gradients differ."""

    @jax.jit
    def step(params, state, scale):
        scaled = jax.tree.map(lambda g: jnp.sin(scale * g) * g, grads)
        updates, state = tx.update(scaled, state, params)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for i in range(steps):
        params, state = step(params, state, 1.0 + i)
    return params


def close(actual, expected):
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-5)


def ours(aux):
    return {
        "per_parameter": optim.per_parameter(aux, lambda i: optax.lamb(0.1 / (1 + i.order))),
        "scale_by": optax.chain(
            optax.adam(0.1), optim.scale_by(aux, lambda i: lambda t: 1 / (1 + t))
        ),
        "freeze": optim.freeze(optax.adamw(0.1), aux, HEAD),
        "layerwise_decay": optax.chain(optax.adam(0.1), optim.layerwise_decay(aux, 0.5)),
        "muon": optim.muon(aux, 0.1, readout=HEAD),
    }


EACH = pytest.mark.parametrize("name", ours(SMALL))


@EACH
def test_works_in_multisteps_and_with_extra_arguments(name):
    tx, params, grads = ours(SMALL)[name], like(SMALL), like(SMALL, 1)
    expected = jax.jit(tx.update)(grads, tx.init(params), params)[0]
    outer = optax.MultiSteps(optax.chain(optax.identity(), tx), 2)
    state, update = outer.init(params), jax.jit(outer.update)
    for _ in range(2):
        updates, state = update(grads, state, params, value=1.0)
    close(updates, expected)


@EACH
def test_works_inside_freeze_and_partition(name):
    tx, params, grads = ours(SMALL)[name], like(SMALL), like(SMALL, 1)
    alone = run(tx, params, grads)
    inside = run(optim.freeze(tx, SMALL, where(path="s/*/w")), params, grads)
    close(inside, {**alone, "s/linear": {**alone["s/linear"], "w": params["s/linear"]["w"]}})
    split = optax.partition({0: tx, 1: optax.set_to_zero()}, {"s/linear": 0, "head": 1})
    close(run(split, params, grads), {**alone, "head": params["head"]})


@EACH
def test_keeps_dtypes(name):
    tx, params = ours(SMALL)[name], optax.tree.cast(like(SMALL), jnp.bfloat16)
    updates, _ = jax.eval_shape(tx.update, params, tx.init(params), params)
    chex.assert_trees_all_equal_dtypes(updates, params)


@EACH
def test_rejects_another_tree(name):
    tx, params = ours(SMALL)[name], like(SMALL)
    with pytest.raises(ValueError, match=r"Only in aux: head/"):
        tx.init({"s/linear": params["s/linear"]})
    wider = {**params, "head": {**params["head"], "w": jnp.ones((1, 3, 2))}}
    with pytest.raises(ValueError, match=r"head/w has shape \(1, 3, 2\)"):
        tx.update(wider, tx.init(params), wider)
    with pytest.raises(TypeError, match=r"hka\.split"):
        tx.init(hka.merge(params, SMALL))


def test_extra_arguments_reach_the_inner_transformation():
    scale = lambda u, s, params=None, *, by: (optax.tree.scale(by, u), s)
    inner = optax.GradientTransformationExtraArgs(optax.init_empty_state, scale)
    grads = like(SMALL)
    for tx in (
        optim.per_parameter(SMALL, lambda _: inner),
        optim.per_parameter(SMALL, lambda _: optax.MultiSteps(inner, 1)),
        optim.freeze(inner, SMALL, HEAD),
    ):
        updates, _ = tx.update(grads, tx.init(grads), by=3.0)
        close(updates["s/linear"], optax.tree.scale(3, grads["s/linear"]))


RULES = {
    None: optax.sgd(0.1, 0.9),
    "lamb": optax.lamb(0.1),
    ("adam", 1): optax.adamw(optax.linear_schedule(0.1, 0, 5), weight_decay=0.5),
    2: optax.adafactor(0.1, min_dim_size_to_factor=2),
    3.0: optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1.0)),
}


@pytest.mark.parametrize("seed", range(3))
def test_per_parameter_equals_each_transformation_alone(seed):
    rng = random.Random(seed)
    aux = {m: {n: rng.choice(list(RULES)) for n in "wb"} for m in "xyz"}
    params = {m: {"w": normal(3, 4, seed=seed), "b": normal(4, seed=seed)} for m in aux}
    grads = like(params, 7)
    result = flat(run(optim.per_parameter(aux, RULES.get), params, grads))
    for path, key in flat(aux).items():
        close(result[path], run(RULES[key], flat(params)[path], flat(grads)[path]))


@pytest.mark.parametrize("key", ["lamb", 2])
def test_a_stack_gets_the_updates_of_its_layers(key):
    aux = describe(lambda x: hk.layer_stack(2)(lambda x: hk.layer_stack(2)(layer)(x))(x), X)
    sizes = jnp.array([[1.0, 10], [100, 0.1]])
    params, grads = (jax.tree.map(lambda x: (x.T * sizes).T, like(aux, seed)) for seed in (0, 1))
    stacked = run(optim.per_parameter(aux, lambda _: RULES[key]), params, grads)
    for index in np.ndindex(2, 2):
        take = lambda tree, index=index: jax.tree.map(lambda x: x[index], tree)
        close(take(stacked), run(RULES[key], take(params), take(grads)))


def test_per_parameter_state_grows_with_parameters_alone():
    aux = {f"m{i}": {"w": i} for i in range(100)}
    tx = optim.per_parameter(aux, lambda i: optax.adam(0.1 + i))
    params = jax.tree.map(lambda _: np.ones(2, np.float32), aux)
    assert jax.tree.structure(jax.eval_shape(tx.init, params)).num_nodes < 10 * len(aux)


@pytest.mark.parametrize("bad", [None, 0.1, optax.adam])
def test_a_rule_that_returns_no_transformation(bad):
    with pytest.raises(TypeError, match="head/b"):
        optim.per_parameter(SMALL, lambda info: bad if info.path == "head/b" else optax.sgd(1))


def factors(tx, aux):
    ones = jax.tree.map(lambda info: np.ones(info.shape, np.float32), aux)
    return flat(tx.update(ones, tx.init(ones))[0])


def test_scale_by_numbers_arrays_and_schedules():
    layers = np.array([1.0, 2, 3])  # As long as the last axis, too.
    given = {
        "s/linear/w": layers,
        "s/linear/b": lambda t: (t + 1) * layers,
        "head/w": np.array([[5, 7]]),
        "head/b": 0.5,
    }
    tx, ones = optim.scale_by(SMALL, lambda i: given[i.path]), optax.tree.ones_like(like(SMALL))
    updates = flat(jax.jit(tx.update)(ones, tx.update(ones, tx.init(ones))[1])[0])
    np.testing.assert_array_equal(updates["s/linear/w"], np.ones((3, 3, 3)) * layers[:, None, None])
    np.testing.assert_array_equal(updates["s/linear/b"], np.ones((3, 3)) * 2 * layers[:, None])
    np.testing.assert_array_equal(updates["head/w"], [[5, 7]] * 3)
    np.testing.assert_array_equal(updates["head/b"], [0.5, 0.5])


@pytest.mark.parametrize("bad", [np.ones(2), np.ones((2, 2)), None, "1", float("nan")])
def test_scale_by_refuses_what_it_cannot_line_up(bad):
    with pytest.raises(ValueError, match="head/w"):
        optim.scale_by(SMALL, lambda info: bad if info.path == "head/w" else 1)


def test_scale_by_after_adam_is_a_learning_rate():
    params, grads = like(SMALL), like(SMALL, 1)
    tx = optax.chain(optax.adamw(0.1), optim.scale_by(SMALL, lambda _: 0.25))
    close(run(tx, params, grads), run(optax.adamw(0.025), params, grads))


def test_freeze_equals_training_the_rest_alone():
    params, grads = like(SMALL), like(SMALL, 1)
    params["head"]["b"] = jnp.array([-0.0, 0.0])
    grads["head"] = {"w": jnp.full((3, 2), jnp.nan), "b": jnp.full(2, 1e9)}
    inner = optax.chain(
        optax.clip_by_global_norm(0.1),
        optax.trace(0.9),
        optax.adamw(0.1, eps=0.1, weight_decay=0.5),
    )
    tx = optim.freeze(inner, SMALL, HEAD)
    result = run(tx, params, grads)
    assert_identical(result["head"], params["head"])
    eager = optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])
    assert_identical(eager["head"], params["head"])
    close(result["s/linear"], run(inner, params["s/linear"], grads["s/linear"]))
    assert optax.tree.size(tx.init(params)) == optax.tree.size(inner.init(params["s/linear"]))
    with pytest.raises(ValueError, match="matches no parameter"):
        optim.freeze(inner, SMALL, where(path="haed/*"))


def test_tree_map_params():
    tx, params = ours(SMALL)["freeze"], like(SMALL)
    state = optax.tree_map_params(tx, lambda _: "moment", tx.init(params))
    assert jax.tree.leaves(state).count("moment") == 4
    tx = ours(SMALL)["per_parameter"]
    with pytest.raises(TypeError, match="optimizer_shardings"):
        optax.tree_map_params(tx, lambda _: "moment", tx.init(params))


def test_freeze_around_a_decay_mask():
    inner = optax.adamw(0.5, weight_decay=0.5, mask=hka.mask(SMALL, where(role="weight")))
    params = like(SMALL)
    result = flat(run(optim.freeze(inner, SMALL, HEAD), params, optax.tree.zeros_like(params), 1))
    close(result, {p: x * (0.75 if p == "s/linear/w" else 1) for p, x in flat(params).items()})


def depths(aux, **options):
    """How many layers from the last each slice is, read back from the updates."""
    found = factors(optim.layerwise_decay(aux, 0.5, **options), aux)
    first = lambda info: found[info.path].reshape(*info.stack_shape, -1)[..., 0]
    return {i.path: np.round(-np.log2(first(i))).astype(int).tolist() for i in ordered(aux)}


def test_depth_is_creation_order():
    found = depths(describe(lambda x: hk.nets.MLP([3] * 12)(x), X))
    assert found == {f"mlp/~/linear_{i}/{n}": 11 - i for i in range(12) for n in "wb"}


@pytest.mark.parametrize("stack", [hk.layer_stack, hand_stack])
def test_each_slice_has_its_own_depth(stack):
    def forward(x):
        x = stack(2)(lambda x: layer(layer(x)))(layer(x))
        x = stack(2)(lambda x: hk.layer_stack(2)(layer)(x))(stack(2)(layer)(x))
        return hk.Linear(3, name="head")(x)

    found = list(depths(describe(forward, X)).values())
    assert found[::2] == found[1::2] == [11, [10, 8], [9, 7], [6, 5], [[4, 3], [2, 1]], 0]


@pytest.mark.parametrize("stack", ["none", "plain", "transparent"])
def test_blocks_as_layers(stack):
    def forward(x):
        block = lambda x: Block()(x)
        body = {
            "none": lambda x: block(block(block(x))),
            "plain": hk.layer_stack(3)(block),
            "transparent": transparent_stack(3)(block),
        }
        return hk.Linear(3, name="head")(body[stack](hk.Linear(4, name="first")(x)))

    found = list(depths(describe(forward, X), blocks=Block).values())
    middle = [[3, 2, 1]] * 16 if stack == "plain" else [3] * 16 + [2] * 16 + [1] * 16
    assert found == [4, 4, *middle, 0, 0]


def test_a_module_that_owns_the_first_and_the_last_parameter():
    get = lambda name: hk.get_parameter(name, [3], init=jnp.ones)
    found = depths(describe(lambda x: layer(x + get("first")) * get("last"), X))
    assert list(found.values()) == [2, 1, 1, 0]


def test_depth_from_a_rule_or_a_tag():
    tagged = hka.retag(hka.retag(SMALL, where(), level=5), HEAD, level=1)
    assert list(depths(tagged, depth="level").values()) == [[2, 1, 0], [2, 1, 0], 3, 3]
    rule = lambda info: np.array([1, 0, 0]) if info.stack_shape else 7
    assert list(depths(SMALL, depth=rule).values()) == [[1, 2, 2], [1, 2, 2], 0, 0]
    for options, message in [
        ({"depth": "levl"}, "Did you mean 'level'"),
        ({"depth": lambda info: info.path}, "s/linear/w"),
        ({"blocks": Block}, "matches no parameter"),
        ({"blocks": hk.Linear, "depth": "level"}, "not both"),
    ]:
        with pytest.raises(ValueError, match=message):
            depths(tagged, **options)
    with pytest.raises(ValueError, match="rate"):
        optim.layerwise_decay(SMALL, 0)


def test_muon_equals_optax_on_each_matrix():
    def forward(ids):
        x = hk.Conv1DTranspose(3, 2)(hk.Conv1D(16, 2)(hk.Embed(24, 3)(ids)))
        body = lambda x: hk.LayerNorm(-1, True, True)(layer(x))
        return hk.Linear(5, name="head")(
            hk.layer_stack(2, name="s")(body)(
                hk.Conv1DTranspose(3, 1)(hk.Conv1DTranspose(12, 2)(x))
            )
        )

    def matrices(tree):
        tree = flat(tree)
        for path in tree:
            if "transpose" in path and path.endswith("/w"):
                tree[path] = tree[path].swapaxes(1, 2)
        hidden = {
            p: x.reshape(-1, x.shape[-1]) for p, x in tree.items() if "conv" in p and p[-1] == "w"
        }
        rest = {p: x.ravel() for p, x in tree.items() if p not in hidden and p != "s/linear/w"}
        return hidden, list(tree["s/linear/w"]), rest

    aux = describe(forward, TOKENS)
    params, grads = like(aux), like(aux, 1)
    actual = run(optim.muon(aux, 0.1, readout=HEAD, weight_decay=0.1), params, grads)
    expected = run(optax.contrib.muon(0.1, weight_decay=0.1), matrices(params), matrices(grads))
    close(matrices(actual), expected)


def test_muon_refuses_to_guess():
    aux = describe(lambda x: layer(x) @ hk.get_parameter("k", [3, 3], init=jnp.ones), X)
    with pytest.raises(ValueError, match="unknown for ~/k"):
        optim.muon(aux, 0.1, readout=None)
    with pytest.raises(ValueError, match="fan axes of '~/k'"):
        optim.muon(hka.retag(aux, where(name="k"), role="weight"), 0.1, readout=None)
    with pytest.raises(ValueError, match="matches no parameter"):
        optim.muon(aux, 0.1, readout=HEAD)
    with pytest.raises(ValueError, match="s/linear/w"):
        optim.muon(SMALL, 0.1, readout=HEAD, adaptive=True)


@pytest.mark.parametrize(
    ("tx", "plain"),
    [
        (optim.freeze(optax.adam(2e-8), SMALL, where(path="s/*")), optax.adam(2e-8)),
        (optim.per_parameter(SMALL, lambda _: optax.adam(2e-8)), optax.adam(2e-8)),
        (optim.muon(SMALL, 2e-8, readout=HEAD), optax.adamw(2e-8, weight_decay=0, nesterov=True)),
        (optim.scale_by(SMALL, lambda info: np.full(info.shape, 0.5)), optax.scale(0.5)),
    ],
)
def test_half_precision_gradients_give_the_updates_that_optax_gives(tx, plain):
    params = like(SMALL)
    grads = optax.tree.cast(params, jnp.float16)
    head = lambda tx: jax.jit(tx.update)(grads, tx.init(params), params)[0]["head"]
    assert head(tx)["w"].all()
    chex.assert_trees_all_equal_dtypes(head(tx), head(plain))
    chex.assert_trees_all_close(head(tx), head(plain), rtol=1e-5)


def old_style_noise():
    def update(update, key, params=None):
        return jax.random.normal(key, update.shape), key

    return optax.GradientTransformation(lambda _: jax.random.PRNGKey(0), update)


@pytest.mark.parametrize("noise", [optax.add_noise(1.0, 0.0, key=0), old_style_noise()])
def test_no_two_layers_or_parameters_share_noise(noise):
    square = lambda x: hk.Linear(3, with_bias=False)(x)
    nested = hk.layer_stack(2)(lambda x: hk.layer_stack(2)(square)(x))
    aux = describe(lambda x: square(square(nested(x))), X)
    tx, zeros = optim.per_parameter(aux, lambda _: noise), optax.tree.zeros_like(like(aux))
    updates = jax.jit(lambda: tx.update(zeros, tx.init(zeros))[0])()
    values = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(updates)])
    assert len(set(values)) == len(values) == 6 * 9


@pytest.mark.parametrize("gradient_dtype", [jax.dtypes.float0, np.float32])
def test_frozen_integers_survive_apply_updates(gradient_dtype):
    params = {"m": {"ids": jnp.array([2**24 + 1]), "on": jnp.array([True]), "w": jnp.ones(1)}}
    grads = {
        "m": {
            "ids": np.zeros(1, gradient_dtype),
            "on": np.zeros(1, gradient_dtype),
            "w": jnp.ones(1),
        }
    }
    tx = optim.freeze(optax.sgd(1.0), {"m": {"ids": True, "on": True, "w": False}}, lambda x: x)
    result = optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])
    assert_identical(result, {"m": {**params["m"], "w": jnp.zeros(1)}})


def test_freezing_everything_is_refused_and_nothing_only_if_optional():
    with pytest.raises(ValueError, match="every parameter"):
        optim.freeze(optax.sgd(1.0), SMALL, where(path="*"))
    tx = optim.freeze(optax.scale(2), SMALL, where(path="decoder/*").optional())
    assert all((factor == 2).all() for factor in factors(tx, SMALL).values())


@EACH
def test_works_on_haikus_immutable_dicts(name):
    tx, params = ours(SMALL)[name], like(SMALL)
    immutable = hk.data_structures.to_immutable_dict(params)
    step = lambda p: optax.apply_updates(p, tx.update(p, tx.init(p), p)[0])
    assert jax.tree.structure(jax.eval_shape(step, immutable)) == jax.tree.structure(immutable)


def test_inject_hyperparams_and_setting_a_rate():
    params = like(SMALL)
    step = lambda tx, state: jax.jit(tx.update)(params, state, params)[0]
    inject = optax.inject_hyperparams
    muon = lambda **options: optim.muon(SMALL, readout=HEAD, **options)
    for injected, plain in [
        (
            inject(optim.muon, "readout")(SMALL, 0.1, readout=HEAD, beta=0.5),
            muon(learning_rate=0.5, beta=0.5),
        ),
        (optim.per_parameter(SMALL, lambda _: inject(optax.sgd)(0.1)), optax.sgd(0.5)),
    ]:
        state = optax.tree.set(injected.init(params), learning_rate=jnp.float32(0.5))
        close(step(injected, state), step(plain, plain.init(params)))
    tx = inject(optim.layerwise_decay)(SMALL, 0.5)
    close(step(tx, tx.init(params)), step(optim.layerwise_decay(SMALL, 0.5), optax.EmptyState()))
    with pytest.raises(TypeError, match="static_args"):
        inject(optim.muon)(SMALL, 0.1, readout=HEAD).init(params)


def test_tree_map_params_on_muon():
    tx = ours(SMALL)["muon"]
    state = optax.tree_map_params(tx, lambda _: "moment", tx.init(like(SMALL)))
    assert jax.tree.leaves(state).count("moment") == 1 + 3 * 2


@pytest.mark.parametrize("as_function", [False, True])
def test_muons_decay_mask_holds_for_both_halves(as_function):
    decays = hka.mask(SMALL, where(role="weight"))
    given = (
        (lambda tree: jax.tree.map(lambda x: x.ndim == 3 or x.shape == (3, 2), tree))
        if as_function
        else decays
    )
    tx = optim.muon(
        SMALL, 0.5, readout=HEAD, weight_decay=0.5, adam_weight_decay=0.2, weight_decay_mask=given
    )
    params = like(SMALL)
    result = flat(run(tx, params, optax.tree.zeros_like(params), steps=1))
    shrink = {"s/linear/w": 0.75, "head/w": 0.9}
    close(result, {path: x * shrink.get(path, 1) for path, x in flat(params).items()})


def test_other_params_than_haikus_are_named():
    tx = optim.freeze(optax.lookahead(optax.sgd(0.1), 2, 0.5), SMALL, HEAD)
    with pytest.raises(TypeError, match=r"not a LookaheadParams\.$"):
        tx.init(optax.LookaheadParams.init_synced(like(SMALL)))
