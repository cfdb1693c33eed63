"""Which stack axes are depth, and the rates that `layerwise_decay` gives them."""

import functools

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import haiku_aux as hka
from haiku_aux import optim, where
from tests.models import Calls, describe, flat, hand_stack, normal, ordered, transparent_stack
from tests.situations import ensemble, layer

X = normal(2, 5)
INNER = hk.transform(lambda x: jnp.tanh(hk.Linear(5)(x)))


def rates(aux, **options):
    """For each kernel, the rate of each of its matrices."""
    ones = jax.tree.map(lambda info: np.ones(info.shape, np.float32), aux)
    tx = optim.layerwise_decay(aux, 0.5, **options)
    updates = flat(tx.update(ones, tx.init(ones))[0])
    return [np.asarray(updates[i.path])[..., 0, 0].tolist() for i in ordered(aux) if i.name == "w"]


def from_use(forward):
    model = hk.transform(forward)
    return hka.infer_from_use(hka.describe(model, X), model, X)


def lifted():
    return hk.lift(jax.vmap(INNER.init, (0, None)))(hk.next_rng_keys(3), X)


def own_array():
    return {
        "linear": {
            n: hk.get_parameter(n, [3, *s], init=jnp.ones) for n, s in [("w", [5, 5]), ("b", [5])]
        }
    }


def apply_layer(stack, index, x):
    return INNER.apply(jax.tree.map(lambda leaf: leaf[index], stack), None, x)


def scanned(stack, x, **options):
    return lax.scan(lambda x, params: (INNER.apply(params, None, x), None), x, stack, **options)[0]


FORWARD, BACKWARD, SAME = [0.25, 0.5, 1], [1, 0.5, 0.25], [1, 1, 1]
WAYS_TO_RUN = {
    "scan": (scanned, FORWARD),
    "reversed_scan": (functools.partial(scanned, reverse=True), BACKWARD),
    "fori_loop": (lambda s, x: lax.fori_loop(0, 3, functools.partial(apply_layer, s), x), FORWARD),
    "python_loop": (
        lambda s, x: apply_layer(s, 2, apply_layer(s, 1, apply_layer(s, 0, x))),
        FORWARD,
    ),
    "backwards": (
        lambda s, x: apply_layer(s, 0, apply_layer(s, 1, apply_layer(s, 2, x))),
        BACKWARD,
    ),
    "jitted_vmap": (lambda s, x: jax.vmap(jax.jit(INNER.apply), (0, None, None))(s, None, x), SAME),
    "map": (lambda s, x: lax.map(lambda params: INNER.apply(params, None, x), s), SAME),
    "python_sum": (lambda s, x: sum(apply_layer(s, index, x) for index in range(3)), SAME),
    "summing_scan": (
        lambda s, x: lax.scan(lambda total, p: (total + INNER.apply(p, None, x), None), x, s)[0],
        SAME,
    ),
    "routed": (lambda s, x: apply_layer(s, x.argmax() % 3, x), SAME),
}


@pytest.mark.parametrize("make", [lifted, own_array])
@pytest.mark.parametrize("way", WAYS_TO_RUN)
def test_use_tells_how_the_slices_run(way, make):
    run, expected = WAYS_TO_RUN[way]
    assert rates(from_use(lambda x: run(make(), x))) == [expected]


def test_an_order_that_cannot_be_read_is_refused_until_it_is_stated():
    def forward(x):
        stack = lifted()
        return lax.fori_loop(0, 3, lambda index, x: apply_layer(stack, 2 - index, x), x)

    for aux in (describe(forward, X), from_use(forward)):
        with pytest.raises(ValueError, match=r"lifted/linear/w.*stack_kinds"):
            rates(aux)
    stated = hka.retag(aux, where(), stack_kinds="reversed")
    assert (
        rates(stated) == rates(hka.infer_from_use(stated, hk.transform(forward), X)) == [BACKWARD]
    )
    assert rates(aux, depth=lambda info: np.array([0, 0, 1])) == [[0.5, 0.5, 1]]
    with pytest.raises(ValueError, match="does not fit"):
        hka.retag(aux, where(), stack_kinds="deep")


@pytest.mark.parametrize("read_use", [False, True])
@pytest.mark.parametrize("blocks", [None, Calls])
def test_experts_within_a_stack_share_their_layers_rate(blocks, read_use):
    def forward(x):
        block = lambda x: Calls()(lambda x: ensemble(x, layer), x)
        return hk.layer_stack(2)(block)(block(layer(x)))

    aux = from_use(forward) if read_use else describe(forward, X)
    assert ordered(aux)[-1].stack_kinds == ("sequential", "parallel")
    assert rates(aux, blocks=blocks) == [0.125, [0.25] * 4, [[0.5] * 4, [1] * 4]]


def test_an_ensemble_of_stacks():
    aux = describe(lambda x: ensemble(layer(x), hk.layer_stack(2)(layer)), X)
    assert rates(aux) == [0.25, [[0.5, 1]] * 4]


@pytest.mark.parametrize("read_use", [False, True])
def test_stacks_that_init_can_see_through(read_use):
    get = from_use if read_use else lambda forward: describe(forward, X)
    square = lambda x: hk.Linear(5)(x)
    assert rates(get(hand_stack(3)(square))) == [FORWARD]
    assert rates(get(lambda x: hk.layer_stack(3)(square)(x, reverse=True))) == [BACKWARD]
    aux = get(lambda x: transparent_stack(3)(square)(x, reverse=True))
    assert [info.path for info in ordered(aux)][::2] == [f"layer_{i}/linear/w" for i in (2, 1, 0)]


@pytest.mark.parametrize("out_axis", [0, 1, -1])
def test_equal_sizes_do_not_make_a_leading_stack(out_axis):
    def forward(x):
        params = hk.lift(jax.vmap(INNER.init, (0, None), out_axis))(hk.next_rng_keys(5), x)
        return jax.vmap(INNER.apply, (out_axis, None, None))(params, None, x)

    kernel = describe(forward, X)["lifted/linear"]["w"]
    expected = ("weight", (5,), (1,)) if out_axis == 0 else ("unknown", (), ())
    assert (kernel.role, kernel.stack_shape, kernel.fan_in_axes) == expected
    kernel = from_use(forward)["lifted/linear"]["w"]
    fans = {0: [(1,), (2,)], 1: [(0,), (2,)], -1: [(0,), (1,)]}[out_axis]
    assert kernel.role == "unknown" or [kernel.fan_in_axes, kernel.fan_out_axes] == fans
