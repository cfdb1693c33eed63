"""The rules of `restore` and `export`, and the one error that lists what is wrong."""

import tracemalloc

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import haiku_aux as hka
from haiku_aux import mup, where
from tests.models import KEY, assert_identical, flat, like, normal

X = normal(2, 4)
HEAD = where(path="head/*")
DEPTH = 12  # As text, "10" sorts before "2".


def block(x):
    return hk.Linear(4, name="q")(x) * hk.Linear(2, name="k")(x).sum()


def stacked(x):
    return hk.Linear(3, name="head")(hk.layer_stack(DEPTH, name="stack")(block)(x))


class Block(hk.Module):
    def __call__(self, x):
        return block(x)


def unstacked(x):
    return hk.Linear(3, name="head")(hk.Sequential([Block() for _ in range(DEPTH)])(x))


MODEL = hk.transform(stacked)
AUX = hka.describe(MODEL, X)
PARAMS = jax.device_get(like(AUX))
RULES = {
    "h.{i}.qk.weight": ("stack/q/w", "stack/k/w"),
    "h.{i}.qk.bias": ("stack/q/b", "stack/k/b"),
    "out.weight": "head/w",
    "out.bias": "head/b",
}


def published():
    q, k = PARAMS["stack/q"], PARAMS["stack/k"]
    tensors = {"out.weight": PARAMS["head"]["w"].T, "out.bias": PARAMS["head"]["b"]}
    for i in range(DEPTH):
        tensors[f"h.{i}.qk.weight"] = np.concatenate([q["w"][i].T, k["w"][i].T])
        tensors[f"h.{i}.qk.bias"] = np.concatenate([q["b"][i], k["b"][i]])
    return dict(sorted(tensors.items()))


def restore(tensors, aux=AUX, rename=RULES, **options):
    return hka.restore(tensors, aux, rename=rename, layout="torch", **options)


def test_it_renames_splits_and_stacks_and_export_undoes_that():
    loaded = restore(published())
    assert_identical(loaded.params, PARAMS)
    assert loaded.state == {}
    row = next(line for line in str(loaded).splitlines() if line.startswith("stack/k/w"))
    assert "h.0.qk.weight to h.11.qk.weight  part 2 of 2, transposed, 12 stacked" in row
    assert_identical(hka.export(PARAMS, AUX, rename=RULES, layout="torch"), published())


def test_it_unstacks_and_stacks_haikus_own_params():
    aux = hka.describe(hk.transform(unstacked), X)
    apart = hka.restore(PARAMS, aux, rename={"stack/{rest}": "block_{i}/{rest}"}).params
    for i in range(DEPTH):
        assert_identical(apart[f"block_{i}/q" if i else "block/q"]["w"], PARAMS["stack/q"]["w"][i])
    again = hka.restore(apart, AUX, rename={"block_{i}/{rest}": "stack/{rest}"}).params
    assert_identical(again, PARAMS)


def test_the_result_does_not_share_memory_with_the_callers_arrays():
    def aligned_copy(array):  # JAX borrows only memory that is aligned like this.
        room = np.empty(array.nbytes + 64, np.uint8)
        copy = room[-room.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
        copy[...] = array
        return copy

    source = jax.tree.map(aligned_copy, PARAMS)
    params = hka.restore(source, AUX).params
    for array in jax.tree.leaves(source):
        array[...] = 0
    assert_identical(params, PARAMS)


def test_one_error_lists_every_fault():
    tensors = published()
    del tensors["h.7.qk.bias"]
    tensors["h.12.qk.weight"] = tensors["h.0.qk.weight"]
    tensors["out.weight"] = tensors["out.weight"].T
    tensors["out.b"] = tensors.pop("out.bias")
    with pytest.raises(ValueError) as caught:
        restore(tensors, unused="*.position_ids")
    for expected in [
        "head/b (3,); nearest: out.b (3,)",
        "h.12.qk.weight (6, 4): stack/q/w, of shape (12, 4, 4), has no layer 12",
        "out.weight is (4, 3), but head/w takes (3, 4) in the layout 'torch'. Is it in the other",
        "stack/k/b (12, 2) lacks the layers 7",
        "These rules match no tensor:\n  out.bias; nearest: out.b (3,)",
        "These globs of `unused` match no tensor:\n  *.position_ids",
    ]:
        assert expected in str(caught.value)


def test_a_parameter_is_filled_just_once():
    with pytest.raises(ValueError, match=r"more than once:\n  head/b from out\.bias and head/b"):
        restore(published() | {"head/b": np.zeros(3, np.float32)})


@pytest.mark.parametrize("seed", range(20))
def test_one_random_slip_is_never_silent(seed):
    rng = np.random.default_rng(seed)
    tensors, rules = published(), dict(RULES)
    name, rule = rng.choice(list(tensors)), rng.choice(list(rules))
    misspelt = lambda text: text.replace(rng.choice([c for c in text if c not in "{i}"]), "x", 1)
    match seed % 5:
        case 0:
            del tensors[name]
        case 1:
            tensors[misspelt(name)] = tensors.pop(name)
        case 2:
            rules[misspelt(rule)] = rules.pop(rule)
        case 3:
            rules[rule] = jax.tree.map(misspelt, rules[rule])
        case 4:
            tensors[name] = tensors[name][1:]
    with pytest.raises(ValueError, match="do not fit together"):
        restore(tensors, rename=rules)


def test_only_what_is_fresh_is_computed_and_it_has_the_bits_of_init():
    def unaffordable(shape, dtype):
        result = jax.ShapeDtypeStruct(shape, dtype)
        return jax.pure_callback(lambda: pytest.fail("This was computed."), result)

    def forward(x, init=None):
        for name in names:
            x = hk.Linear(4, False, init, name=name)(x)
        return hk.Linear(3, name="head")(x)

    names = ["body", *(f"body_{index}" for index in range(20))]
    model = hka.wrap(hk.transform(forward))
    aux = hka.describe(model, X)
    body = {f"{name}/w": np.eye(4, dtype=np.float32) for name in names}
    options = {"layout": "haiku", "fresh": HEAD, "init": lambda: model.init(KEY, X, init)}
    init = lambda shape, dtype: hk.next_rng_key().size * unaffordable(shape, dtype)
    loaded = hka.restore(body, aux, **options)
    assert_identical(loaded.params["head"], hka.split(model.init(KEY, X))[0]["head"])
    assert_identical(loaded.params["body"]["w"], body["body/w"])

    old_head = {"head/b": np.ones(3, np.float32)}
    with pytest.raises(ValueError, match="`fresh` selects head/b"):
        hka.restore(body | old_head, aux, **options)
    assert (
        not hka.restore(body | old_head, aux, unused="head/*", **options).params["head"]["b"].any()
    )
    with pytest.raises(ValueError, match="`fresh` needs `init`"):
        hka.restore(body, aux, layout="haiku", fresh=HEAD)


def test_casts_and_those_that_would_spoil_values():
    half = {name: x.astype(jnp.bfloat16) for name, x in published().items()}
    expected = jax.tree.map(lambda x: x.astype(jnp.bfloat16).astype(np.float32), PARAMS)
    assert_identical(restore(half).params, expected)
    with pytest.raises(ValueError, match="holds int8, and the parameter float32"):
        restore(published() | {"out.bias": np.ones(3, np.int8)})
    with pytest.raises(ValueError, match="too large for float16"):
        aux = hka.describe(MODEL, X.astype(jnp.float16))
        restore(published() | {"out.bias": np.full(3, 1e6, np.float32)}, aux)


def test_parameters_are_placed_on_their_shardings():
    placed = hka.distributed.fsdp(AUX, jax.sharding.Mesh(jax.devices()[:2], "x"), "x", min_size=1)
    tensors = {name: x for name, x in published().items() if name.startswith("h.")}
    rules = {name: paths for name, paths in RULES.items() if name.startswith("h.")}
    init = lambda: MODEL.init(KEY, X)
    params = restore(tensors, rename=rules, fresh=HEAD, init=init, shardings=placed).params
    assert jax.tree.map(lambda x: x.sharding, params) == placed
    assert_identical(params["stack/q"], PARAMS["stack/q"])


def test_the_host_holds_one_parameter_and_one_tensor_at_a_time(tmp_path):
    model = hk.transform(lambda x: hk.nets.MLP([512] * 16, with_bias=False)(x))
    aux = hka.describe(model, np.ones(512, np.float32))
    tensors = {path: np.ones((512, 512), np.float16) for path in flat(aux)}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    tracemalloc.start()
    try:
        hka.restore(tmp_path, aux, layout="torch")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < (16 + 2) * 512 * 512 * 4


def with_batch_norm(name):
    forward = lambda x: hk.BatchNorm(True, True, 0.9, name=name)(x, True)
    return hk.transform_with_state(forward)


def test_state_comes_along_and_follows_the_rules(tmp_path):
    model, renamed, path = with_batch_norm("old"), with_batch_norm("new"), tmp_path / "model"
    params, state = model.init(KEY, X)
    _, state = model.apply(params, state, None, X + 1)
    hka.save(path, params, hka.describe(model, X), state=state)
    assert_identical(hka.load_state(path), state)
    assert_identical(hka.restore(path, hka.describe(model, X)).state, state)

    aux = hka.describe(renamed, X)
    expected = {module.replace("old", "new"): bundle for module, bundle in state.items()}
    for init in (None, lambda: renamed.init(KEY, X)):
        loaded = hka.restore(path, aux, rename={"old/{rest}": "new/{rest}"}, init=init)
        assert_identical(loaded.state, expected)
    with pytest.raises(ValueError, match="where the state 'old/~/mean_ema/"):
        hka.restore(path, aux, rename={"old/scale": "new/scale", "old/offset": "new/offset"})


def test_a_file_saved_under_mup_is_converted_or_refused(tmp_path):
    mlp = lambda width: hk.transform(lambda x: hk.nets.MLP([width, 2])(x))
    scaled = lambda base: mup.wrap(mlp(16), hka.describe(mlp(base), X), where(path="*linear_1/*"))
    model, path = scaled(4), tmp_path / "model"
    aux = hka.describe(model, X)
    params = like(aux)
    hka.save(path, params, aux)
    assert_identical(hka.restore(path, aux).params, params)
    for target in (mlp(16), scaled(8)):
        restored = hka.restore(path, hka.describe(target, X)).params
        expected = model.apply(params, None, X)
        np.testing.assert_allclose(target.apply(restored, None, X), expected, rtol=1e-5)
    with pytest.raises(ValueError, match="under muP"):
        hka.restore(params, aux)
    with pytest.raises(ValueError, match="under muP"):
        hka.export(params, aux, layout="haiku")


def test_export_is_strict_too():
    with pytest.raises(ValueError, match=r"lead to no parameter:\n  hed/w; nearest: head/w"):
        hka.export(PARAMS, AUX, rename={"out.weight": "hed/w"}, layout="torch")
    with pytest.raises(ValueError, match="more than once"):
        hka.export(PARAMS, AUX, rename={"head/b": "head/w"}, layout="torch")


def using(product, shape):
    model = hk.transform(lambda x: product(x, hk.get_parameter("w", shape, init=jnp.ones)))
    return model, hka.infer_from_use(hka.describe(model, X), model, X)


def test_a_square_matrix_follows_the_fan_axes_that_were_saved_with_it():
    (old, old_aux), (new, aux) = using(jnp.dot, [4, 4]), using(jnp.inner, [4, 4])
    params = like(old_aux)
    loaded = hka.restore(hka.merge(params, old_aux), aux)
    assert "transposed" in str(loaded)
    np.testing.assert_allclose(new.apply(loaded.params, None, X), old.apply(params, None, X), 1e-5)

    einsum = lambda formula: using(lambda x, w: jnp.einsum(formula, x, w), [4, 4, 4])[1]
    old_aux, aux = einsum("bi,ijk->bjk"), einsum("bi,jki->bjk")
    with pytest.raises(ValueError, match="the source has other fan axes"):
        hka.restore(hka.merge(like(old_aux), old_aux), aux)


@pytest.mark.parametrize(
    "rename, message",
    [
        (list(RULES), "must map source names to paths"),
        ({"a": 3}, "The rule for 'a' must be a path"),
        ({"a": {"to": "b", "layout": "keras"}}, "must be 'torch' or 'haiku'"),
        ({"a": ("b/{i}", "c")}, "the same placeholders"),
        (RULES | {"out.weight": ("head/w", "head/typo")}, "head/typo, which the model lacks"),
        (RULES | {"out.weight": ("head/w", "stack/k/w")}, "cannot lie side by side"),
    ],
)
def test_a_bad_rule_is_explained(rename, message):
    with pytest.raises((TypeError, ValueError), match=message):
        restore(published(), rename=rename)


def test_export_refuses_what_cannot_be_joined():
    with pytest.raises(ValueError, match="cannot lie side by side"):
        hka.export(PARAMS, AUX, rename={"both": ("head/w", "stack/k/w")}, layout="torch")
    with pytest.raises(ValueError, match=r"head/b .*is not a stack along 2 axes"):
        hka.export(PARAMS, AUX, rename={"h.{i}.{j}": "head/b"}, layout="torch")


def test_a_bad_source_is_explained(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "config.json").write_text('{"hidden_size": 4}')
    cases = [
        ((PARAMS, AUX), r"pass `hka\.merge"),
        (published() | {"out.bias": [0.0] * 3}, "Convert it to a NumPy or JAX array"),
        ({"a/b": X, "a//b": X}, "two tensors named 'a/b'"),
        (tmp_path / "empty", "holds no safetensors file"),
        (tmp_path / "config.json", "no index of shards"),
    ]
    for source, message in cases:
        with pytest.raises((TypeError, ValueError), match=message):
            restore(source)
