"""Optimizers that divide their work among devices, beside the same ones undivided."""

import functools

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import PartitionSpec as P

import haiku_aux as hka
from haiku_aux import optim, where
from haiku_aux.distributed import replicate, unreplicate
from haiku_aux.optim._division import Param, divide
from tests.models import assert_identical, cases, describe, like, normal, transformer


def forward(x):
    inner = lambda x: hk.layer_stack(2)(lambda x: hk.Linear(6, False)(x))(x)
    x = hk.layer_stack(5, name="stack")(inner)(hk.Conv1D(6, 3)(x))
    with hka.tag(role="weight", fan_in_axes=1, fan_out_axes=2):
        x = x @ hk.get_parameter("experts", [3, 6, 4], init=jnp.ones)
    return hk.Linear(2, False, name="head")(x)


@pytest.fixture(autouse=True)
def _small_rounds(monkeypatch):
    """So that this small model has rounds of like pieces, as a real one does."""
    monkeypatch.setattr("haiku_aux.optim._division._SMALLEST_ROUND", 64)


AUX = describe(forward, normal(4, 3))
PARAMS = like(AUX)
HEAD = where(path="head/*")


def by_rule(rule):
    return lambda aux=AUX, **axis: optim.per_parameter(aux, rule, **axis)


def mixed(info):
    if info.stack_shape:
        return optax.noisy_sgd(0.1, key=0)
    return optax.adam(0.1, mu_dtype=jnp.bfloat16) if info.order % 2 else optax.sgd(0.1)


def muon(**axis):
    decay = hka.mask(AUX, where(role="weight") & ~where(name="experts"))
    options = {"weight_decay": 0.1, "adam_weight_decay": 0.2, "weight_decay_mask": decay}
    return optim.muon(AUX, optax.linear_schedule(0.1, 0.01, 3), readout=HEAD, **options, **axis)


ADAMW = by_rule(lambda info: optax.adamw(0.1 / (1 + info.order)))
OPTIMIZERS = {
    "adamw": ADAMW,
    "lamb": by_rule(lambda info: optax.lamb(0.1)),
    "adafactor": by_rule(lambda info: optax.adafactor(0.1, min_dim_size_to_factor=2)),
    "muon": muon,
    "starts_from_params": by_rule(lambda info: optax.contrib.schedule_free_sgd(0.1)),
    "mixed": by_rule(mixed),
    "chained": lambda **axis: optim.freeze(
        optax.chain(
            optax.clip_by_global_norm(1.0), ADAMW(**axis), optim.scale_by(AUX, lambda i: i.order)
        ),
        AUX,
        HEAD | (where(path="stack/*") & (lambda info: np.arange(10).reshape(5, 2) < 3)),
    ),
    "multi_steps": lambda **axis: optax.MultiSteps(ADAMW(**axis), 2),
    "injected": lambda **axis: optax.inject_hyperparams(
        lambda rate: optim.muon(AUX, rate, readout=None, **axis)
    )(0.1),
}


def step_of(tx):
    def step(state, grads):
        params, moments = state
        updates, moments = tx.update(grads, moments, params)
        return optax.apply_updates(params, updates), moments

    return step


def undivided(tx, steps=3, params=PARAMS):
    state, step = (params, tx.init(params)), jax.jit(step_of(tx))
    for seed in range(steps):
        state = step(state, like(params, seed + 1))
    return state


def under_pmap(tx, state, count, seeds=range(3)):
    step = jax.pmap(step_of(tx), "i", in_axes=(0, None), devices=jax.devices()[:count])
    for seed in seeds:
        state = step(state, like(unreplicate(state[0]), seed + 1))
    return state


def replicated(tx, count, params=PARAMS):
    return replicate((params, tx.init(params)), jax.devices()[:count])


def assert_close(actual, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5), actual, expected)


@pytest.mark.parametrize(
    ("name", "count"),
    cases(
        [(name, count) for name in OPTIMIZERS for count in (2, 3, 8)],
        quick=[("adamw", 8), ("adafactor", 2), ("muon", 3), ("chained", 3), ("multi_steps", 2)],
    ),
)
def test_results_are_the_undivided_ones_on_every_device(name, count):
    tx = OPTIMIZERS[name](axis_name="i")
    copies, _ = under_pmap(tx, replicated(tx, count), count)
    assert all((np.asarray(x) == np.asarray(x)[0]).all() for x in jax.tree.leaves(copies))
    assert_close(unreplicate(copies), undivided(OPTIMIZERS[name]())[0])


def test_orbax_saves_the_whole_state_and_it_resumes_on_other_devices(tmp_path):
    tx = OPTIMIZERS["mixed"](axis_name="i")
    halfway = unreplicate(under_pmap(tx, replicated(tx, 3), 3, seeds=[0]))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", halfway)
        checkpointer.wait_until_finished()
        saved = checkpointer.restore(tmp_path / "run", (PARAMS, tx.init(PARAMS)))
    params, moments = unreplicate(under_pmap(tx, replicate(saved, jax.devices()[:2]), 2, [1, 2]))
    expected_params, expected_moments = undivided(OPTIMIZERS["mixed"]())
    assert_close(params, expected_params)
    numbers = lambda tree: [
        np.float64(jax.random.key_data(x) if "key" in str(x.dtype) else x)
        for x in jax.tree.leaves(tree)
    ]
    for actual, expected in zip(numbers(moments), numbers(expected_moments), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-2)  # Some are bfloat16.


@pytest.mark.parametrize("axis", ["i", None])
def test_pmap_of_init_gives_the_same_shares(axis):
    tx, devices = OPTIMIZERS["starts_from_params"](axis_name="i"), jax.devices()[:3]
    params, expected = replicated(tx, 3)
    assert_identical(jax.pmap(tx.init, axis, devices=devices)(params), expected)
    assert_identical(unreplicate(expected), tx.init(PARAMS))


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("depth", [1, 5, 6])
def test_a_device_holds_little_more_than_its_share(stacked, depth):
    aux = describe(transformer(32, depth, stacked), np.zeros((1, 2), int))
    tx, params = ADAMW(aux, axis_name="i"), jax.tree.map(lambda i: np.ones(i.shape, i.dtype), aux)
    nbytes = lambda tree: sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))
    whole = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(tx.init, params))
    assert nbytes(replicate(whole, jax.devices()[:4])) / 4 < 0.29 * nbytes(whole)


@pytest.mark.parametrize("seed", range(30))
def test_each_layer_goes_to_one_device_and_none_gets_much_more(seed):
    rng = np.random.default_rng(seed)
    devices, stacks = int(rng.integers(1, 9)), [(), (), (), (1,), (5,), (8,), (3, 4)]
    params = [
        Param(
            ("m", str(i)), stacks[rng.integers(len(stacks))], int(rng.choice([4, 100, 900, 1000]))
        )
        for i in range(rng.integers(1, 30))
    ]
    costs = {param: param.layer_bytes for param in params}
    rounds = divide(costs, costs, devices)
    given = [
        (piece.param, layer)
        for each in rounds
        for own in each
        for piece in own
        for layer in range(piece.start, piece.stop)
    ]
    assert sorted(given) == sorted((p, layer) for p in params for layer in range(p.layers))
    load = lambda own: sum(costs[piece.param] * (piece.stop - piece.start) for piece in own)
    held = sum(max(map(load, each)) for each in rounds)
    assert held <= sum(costs[param] for param, _ in given) / devices + max(costs.values())


def test_under_shard_map():
    tx, mesh = muon(axis_name="i"), jax.sharding.Mesh(jax.devices()[:2], "i")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(), P("i"), P()), out_specs=(P(), P("i")))
    def step(params, moments, grads):
        params, moments = step_of(tx)((params, jax.tree.map(lambda x: x[0], moments)), grads)
        return params, jax.tree.map(lambda x: x[None], moments)

    params, moments = PARAMS, replicate(tx.init(PARAMS), jax.devices()[:2])
    params = jax.device_put(params, jax.NamedSharding(mesh, P()))
    for seed in range(3):
        params, moments = step(params, moments, like(PARAMS, seed + 1))
    assert_close(params, undivided(muon())[0])
    assert jax.tree.structure(unreplicate(moments)) == jax.tree.structure(tx.init(PARAMS))


def test_shard_map_accepts_devices_that_have_no_work():
    aux = {"head": AUX["head"]}
    tx, mesh = ADAMW(aux, axis_name="i"), jax.sharding.Mesh(jax.devices()[:3], "i")
    first_update = lambda tx: lambda params: tx.update(params, tx.init(params), params)[0]
    sharded = jax.shard_map(first_update(tx), mesh=mesh, in_specs=P(), out_specs=P())
    assert_close(jax.jit(sharded)(like(aux)), first_update(ADAMW(aux))(like(aux)))


def test_with_finetune_and_a_state_that_changes_its_dtype():
    aux = hka.finetune(hk.transform(forward), AUX, lora=where(path="stack/*"), rank=2).aux
    params = optax.tree.cast(like(aux), jnp.bfloat16)
    grads, tx, plain = like(aux, seed=1), ADAMW(aux, axis_name="i"), ADAMW(aux)
    update = lambda state: tx.update(grads, state[1], state[0])
    updates, moments = unreplicate(
        jax.pmap(update, "i", devices=jax.devices()[:2])(replicated(tx, 2, params))
    )
    expected = jax.jit(plain.update)(grads, plain.init(params), params)
    assert_close((updates, moments.states), expected)
    assert jax.tree.leaves(moments)[1].dtype == jnp.float32


def test_misuse_raises():
    tx, devices = ADAMW(axis_name="i"), jax.devices()[:2]
    state, whole = replicated(tx, 2), (PARAMS, tx.init(PARAMS))
    run = lambda state, axis="i", tx=tx: jax.pmap(lambda s: step_of(tx)(s, s[0]), axis)(state)
    first = jax.tree.map(lambda x: np.asarray(x)[0], state)
    stacked = lambda tree, count: jax.tree.map(lambda x: np.stack([x] * count), tree)
    names, adam = jax.tree.map(lambda info: info.name, AUX), lambda _: optax.adam(0.1)
    for misuse, message in [
        (lambda: run(state, "j"), "axis 'i', which is not in use"),
        (lambda: jax.pmap(tx.init, "j")(state[0]), "axis 'i', which is not in use"),
        (lambda: step_of(tx)(whole, PARAMS), "axis 'i', which is not in use"),
        (lambda: run(stacked(whole, 2)), "needs its device's share"),
        (lambda: run(stacked(first, 3)), "among 2 devices, but the axis 'i' has 3"),
        (
            lambda: run(state, tx=optim.per_parameter(names, adam, axis_name="i")),
            "other parameters",
        ),
        (lambda: replicate(first, devices), "divided already"),
        (lambda: unreplicate(first[1]), "no device axis"),
        (lambda: unreplicate(jax.pmap(lambda s: s)(stacked(first, 2))), r"the shares \[0 0\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            misuse()
    params, _ = run(stacked(first, 2))  # The second device has the share of the first.
    assert any(np.isnan(x).any() for x in jax.tree.leaves(params))
