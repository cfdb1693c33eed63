import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import haiku_aux as hka
from haiku_aux.distributed import replicate, unreplicate
from tests.models import TOKENS, describe, flat, like, transformer

AUX = describe(transformer(depth=3, stacked=True), TOKENS)
UP = "stack/block/up"


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16, jnp.bfloat16, jnp.int16])
def test_each_layer_has_numpys_norm(dtype):
    grads = jax.tree.map(lambda x: (1000 * np.asarray(x)).astype(dtype), like(AUX))
    for path, norm in flat(jax.jit(lambda g: hka.norms(g, AUX))(grads)).items():
        rows = np.float64(flat(grads)[path]).reshape(*flat(AUX)[path].stack_shape, -1)
        assert norm.dtype == jnp.float32
        np.testing.assert_allclose(norm, np.linalg.norm(rows, axis=-1), rtol=1e-5)


def test_groups_under_pmap():
    grads = like(AUX)
    by_role = jax.pmap(lambda g: hka.norms(g, AUX, by=lambda info: info.role))
    found = unreplicate(by_role(replicate(grads)))
    assert set(found) == {"weight", "bias", "norm", "embedding"}
    for role, norm in found.items():
        group = [np.ravel(x) for path, x in flat(grads).items() if flat(AUX)[path].role == role]
        assert norm == pytest.approx(np.linalg.norm(np.concatenate(group)), rel=1e-5)
    with pytest.raises(ValueError, match="unreplicate"):
        hka.norms(replicate(grads), AUX)


def test_a_nan_shows_in_its_own_layer_alone_and_in_the_summary():
    aux = {UP: AUX[UP]}
    grads = {UP: {"w": np.full((3, 16, 32), 0.5**4.5), "b": np.zeros((3, 32))}}
    grads[UP]["w"][1, 2, 3] = np.nan
    lines = str(hka.summary(aux, norm=hka.norms(grads, aux))).splitlines()
    assert lines[2].endswith("  1 nan 1") and lines[3].endswith("  0 0 0")


def test_aux_without_info_and_odd_dtypes():
    grads = {"m": {"z": jnp.array([3j, 4]), "n": np.zeros(2, jax.dtypes.float0)}}
    assert hka.norms(grads, {"m": {"z": "a", "n": "b"}}) == {"m": {"z": 5, "n": 0}}


def test_layers_that_a_module_keeps_in_one_array():
    def forward(x):
        w = hk.get_parameter("w", [2, 3, 3], init=jnp.ones)
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w)[0]

    model, x = hk.transform(forward), jnp.ones((1, 3))
    aux = hka.infer_from_use(hka.describe(model, x), model, x)
    assert hka.norms(model.init(None, x), aux)["~"]["w"].tolist() == [3, 3]
