"""An aux value that holds an `Info` serves wherever an `Info` does."""

import collections
import dataclasses

import chex
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh

import haiku_aux as hka
from haiku_aux import distributed, mup, optim, where
from haiku_aux._info.record import replace
from tests.models import KEY, assert_identical, flat, like, normal
from tests.situations import layer

X = normal(2, 3)
HEAD = where(path="head/*")
Pair = collections.namedtuple("Pair", "info rate")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StaticField:
    info: hka.Info = dataclasses.field(metadata={"static": True})
    rate: jax.Array


@chex.dataclass
class ChexRecord:
    info: hka.Info
    rate: float


# How each kind of value is made, and how its Info is read back.
HOLDERS = {
    "tuple": (lambda info: (info, 0.5), lambda value: value[0]),
    "nested": (lambda info: {"a": [np.ones(2), {"b": info}]}, lambda value: value["a"][1]["b"]),
    "named_tuple": (lambda info: Pair(info, 0.5), lambda value: value.info),
    "static_field": (lambda info: StaticField(info, np.ones(())), lambda value: value.info),
    "chex": (lambda info: ChexRecord(info=info, rate=0.5), lambda value: value.info),
}


def network(width=8):
    def forward(x):
        x = hk.layer_stack(2, name="s")(lambda x: hk.Linear(width)(x))(hk.Linear(width)(x))
        return hk.Linear(2, name="head")(x @ hk.get_parameter("k", [width, width], init=ORTHOGONAL))

    return hk.transform(forward)


ORTHOGONAL = hk.initializers.Orthogonal()
PLAIN = hka.infer_from_use(hka.describe(network(), X), network(), X)


def holding(kind, model):
    make, _ = HOLDERS[kind]
    return hka.wrap(model, lambda ctx: make(hka.infer(ctx)))


def infos(kind, aux):
    _, read = HOLDERS[kind]
    return {path: read(value) for path, value in flat(aux).items()}


def updates_of(make_tx, aux):
    params = jax.tree.map(
        lambda x: (
            np.asarray(x) * np.arange(1, len(x) + 1, dtype="f4").reshape(-1, *[1] * (x.ndim - 1))
        ),
        like(PLAIN),
    )
    tx = make_tx(aux)
    return tx.update(params, tx.init(params), params)[0]


MESH = Mesh(jax.devices()[:2], "d")
JOBS = [
    lambda aux: hka.mask(aux, where(role="weight") & ~HEAD),
    lambda aux: distributed.fsdp(aux, MESH, "d", min_size=0),
    lambda aux: distributed.shardings(aux, MESH, {"out": "d"}),
    lambda aux: distributed.optimizer_shardings(
        optax.adam(1), aux, distributed.fsdp(aux, MESH, "d")
    ),
    lambda aux: str(hka.summary(aux)).splitlines()[-4:],
]
OPTIMIZERS = [
    lambda aux: optim.per_parameter(aux, lambda _: optax.scale_by_trust_ratio(eps=1.0)),
    lambda aux: optim.layerwise_decay(aux, 0.5),
    lambda aux: optim.freeze(optax.scale(2), aux, HEAD),
    lambda aux: optim.muon(aux, 0.1, readout=HEAD),
]


@pytest.mark.parametrize("kind", HOLDERS)
def test_every_function_finds_the_info(kind):
    aux = hka.infer_from_use(hka.describe(holding(kind, network()), X), network(), X)
    assert infos(kind, aux) == flat(PLAIN)
    for job in JOBS:
        assert job(aux) == job(PLAIN)
    for make_tx in OPTIMIZERS:
        assert_identical(updates_of(make_tx, aux), updates_of(make_tx, PLAIN))
    assert infos(kind, hka.retag(aux, HEAD, note=1)) == flat(hka.retag(PLAIN, HEAD, note=1))
    with pytest.raises(ValueError, match="head/w has shape"):
        hka.assert_compatible({**like(PLAIN), "head": {"w": X, "b": X[:, 0]}}, aux)


def test_mup_and_files_keep_the_rest_of_the_value(tmp_path):
    base = hka.infer_from_use(hka.describe(holding("tuple", network()), X), network(), X)
    params, aux = hka.split(mup.wrap(holding("tuple", network(16)), base, HEAD).init(KEY, X))
    expected, plain = hka.split(mup.wrap(network(16), PLAIN, HEAD).init(KEY, X))
    assert_identical(params, expected)
    assert flat(aux) == {path: (info, 0.5) for path, info in flat(plain).items()}
    mup.adam(aux, 0.1).init(params)
    hka.save(tmp_path / "file", params, aux)
    assert hka.load(tmp_path / "file")[1] == aux


def test_the_users_functions_get_the_whole_value():
    aux = hka.retag(hka.describe(holding("tuple", network()), X), where(name="k"), role="other")
    seen = []
    look = lambda value: seen.append(value) or 1
    hka.mask(aux, where(name="w") | (lambda value: look(value) > 0) | HEAD)
    hka.summary(aux, column=look)
    optim.scale_by(aux, look)
    optim.layerwise_decay(aux, 0.5, depth=look)
    optim.per_parameter(aux, lambda value: optax.scale(look(value) + HEAD(value)))
    assert len(seen) == 4 + 4 * 7 and all(rate == 0.5 for _, rate in seen)


def test_a_function_on_a_held_info_does_not_guess_a_role():
    aux = hka.describe(holding("tuple", network()), X)
    with pytest.raises(ValueError, match="unknown for ~/k"):
        hka.mask(aux, lambda value: value[0].role == "weight")


def test_two_infos_or_one_out_of_reach_are_refused():
    class Opaque:
        def __init__(self, info):
            self.info = info

    twice = hka.describe(hka.wrap(network(), lambda ctx: [hka.infer(ctx)] * 2), X)
    with pytest.raises(TypeError, match="linear/w' holds 2 Infos"):
        optim.per_parameter(twice, lambda _: optax.lamb(1))
    with pytest.raises(TypeError, match=r"s/linear/w.*dataclass"):
        hka.describe(hka.wrap(network(), lambda ctx: Opaque(hka.infer(ctx))), X)


@pytest.mark.parametrize("hide", [lambda x: x, lambda x: (1, {"a": x}), lambda x: lambda: x])
def test_no_array_gets_into_tags(hide):
    annotator = lambda ctx: dataclasses.replace(hka.infer(ctx), tags={"n": hide(ctx.param.sum())})
    with pytest.raises(TypeError, match="tag 'n' of 'linear/w'"):
        hka.describe(hka.wrap(hk.transform(layer), annotator), X)


def test_replacing_a_field_is_checked():
    info = PLAIN["head"]["w"]
    with pytest.raises(TypeError, match="Did you mean 'role'"):
        replace(info, rol="bias")
    with pytest.raises(ValueError, match="Did you mean 'weight'"):
        dataclasses.replace(info, role="wieght")
    assert hash(dataclasses.replace(info, tags={"a": [1]}).tags) == hash(
        hka.retag(PLAIN, HEAD, a=[1])["head"]["w"].tags
    )


def both(tree):
    return {"actor": tree, "critic": tree}


@pytest.mark.parametrize("with_bias", [True, False])
@pytest.mark.parametrize(
    "job",
    [
        lambda aux, params: hka.mask(aux, where(role="weight")),
        lambda aux, params: hka.mask(aux, lambda value: True),
        lambda aux, params: hka.summary(aux),
        lambda aux, params: hka.merge(params, aux),
        lambda aux, params: hka.assert_compatible(params, aux),
        lambda aux, params: hka.split(both(hka.merge(params["actor"], aux["actor"])), default=0),
        lambda aux, params: distributed.fsdp(aux, MESH, "d"),
        lambda aux, params: optim.per_parameter(aux, lambda _: optax.lamb(1)),
        lambda aux, params: optim.scale_by(jax.tree.map(lambda _: 1, aux), len).init(params),
    ],
)
def test_a_tree_of_three_levels_is_refused(job, with_bias):
    aux = hka.describe(hk.transform(lambda x: hk.Linear(2, with_bias)(x)), X)
    with pytest.raises(TypeError, match=r"'actor/linear' holds further.*multi_transform"):
        job(both(aux), both(jax.tree.map(lambda info: jnp.ones(info.shape), aux)))
