"""What `finetune` trains and what it leaves alone. `test_lora.py` has the factors' arithmetic."""

import chex
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import haiku_aux as hka
from haiku_aux import optim, where
from tests.models import KEY, TOKENS, Block, assert_identical, flat, like, normal, transformer
from tests.situations import lifted_with_state

MODEL = hk.without_apply_rng(hk.transform(transformer(depth=4, stacked=True)))
AUX = hka.describe(MODEL, TOKENS)
PARAMS = jax.tree.map(lambda x: x / 4, like(AUX))
HEAD, STACK, WEIGHTS = where(path="head/*"), where(path="stack/*"), where(role="weight")
UP = "stack/block/up"
X = normal(6, 3)


def layers(*chosen):
    return STACK & (lambda info: np.isin(np.arange(4), chosen))


def test_trainable_holds_what_is_selected_and_nothing_else():
    tuned = hka.finetune(MODEL, AUX, train=HEAD, lora=where(path="*/up/w"), rank=2)
    trainable, aux = hka.split(tuned.init(KEY, PARAMS))
    assert {path: x.shape for path, x in flat(trainable).items()} == {
        f"{UP}/w_lora_a": (4, 16, 2),
        f"{UP}/w_lora_b": (4, 2, 32),
        "head/w": (16, 24),
        "head/b": (24,),
    }
    assert aux == tuned.aux and aux["head"] == AUX["head"]
    hka.assert_compatible(trainable, aux)
    assert [info.path for info in flat(aux).values()] == list(flat(aux))

    assert sum(flat(hka.mask(aux, WEIGHTS & where(within=Block))).values()) == 2
    assert f"{UP}/w_lora_a" in str(hka.summary(aux))
    hka.distributed.fsdp(aux, jax.sharding.Mesh(jax.devices(), "x"), "x")
    jax.eval_shape(optim.muon(aux, 0.1, readout=HEAD).init, trainable)

    jax.jit(lambda t: t, donate_argnums=0)(trainable)
    assert not PARAMS["head"]["w"].is_deleted()


def test_gradients_are_the_plain_models_and_frozen_work_is_gone():
    tuned = hka.finetune(MODEL, AUX, train=HEAD | layers(1, 3))
    trainable, _ = hka.split(tuned.init(None, PARAMS))
    loss = lambda tuned: lambda t, p: (tuned.apply(t, p, TOKENS) ** 2).mean()
    whole = jax.jit(jax.grad(lambda p: (MODEL.apply(p, TOKENS) ** 2).mean()))
    expected = flat(whole(PARAMS))
    for path, grad in flat(jax.jit(jax.grad(loss(tuned)))(trainable, PARAMS)).items():
        rows = np.array([1, 3]) if path.startswith("stack") else ...
        np.testing.assert_allclose(grad, expected[path][rows], atol=1e-6)

    head_only = hka.finetune(MODEL, AUX, train=HEAD)
    traced = jax.jit(jax.grad(loss(head_only))).trace({"head": PARAMS["head"]}, PARAMS)
    assert str(traced.jaxpr).count("scan[") == 1  # There is no backward pass through the stack.
    assert all(np.size(constant) <= TOKENS.size for constant in traced.jaxpr.consts)


def test_layers_of_one_stack_may_be_trained_adapted_or_frozen():
    tuned = hka.finetune(MODEL, AUX, train=layers(3), lora=WEIGHTS & layers(1, 2), rank=2)
    trainable = jax.tree.map(lambda x: x / 4, like(tuned.aux, seed=1))
    own, merged = trainable[UP], tuned.merge(trainable, PARAMS)
    expected = np.array(PARAMS[UP]["w"])
    expected[1:3] += np.matmul(own["w_lora_a"], own["w_lora_b"])
    expected[3] = own["w"][0]
    np.testing.assert_allclose(merged[UP]["w"], expected, atol=1e-6)
    assert_identical(merged[UP]["w"][0], PARAMS[UP]["w"][0])
    assert_identical(merged["head"], PARAMS["head"])
    actual = jax.jit(tuned.apply)(trainable, PARAMS, TOKENS)
    np.testing.assert_allclose(actual, jax.jit(MODEL.apply)(merged, TOKENS), atol=1e-4)


@pytest.mark.parametrize(
    ("chosen", "stack_shape"),
    [
        pytest.param([[1, 0, 1], [1, 0, 1]], (2, 2), marks=pytest.mark.exhaustive),
        ([[0, 0, 1], [1, 1, 0]], (3, 1)),
    ],
)
def test_any_layers_of_a_nested_stack(chosen, stack_shape):
    inner = lambda x: hk.layer_stack(3)(lambda x: hk.Linear(3, False)(x))(x)
    model, chosen = hk.transform(lambda x: hk.layer_stack(2)(inner)(x)), np.array(chosen, bool)
    aux = hka.describe(model, X)
    params = like(aux)
    (before,) = jax.tree.leaves(params)
    for keyword in ("train", "lora"):
        tuned = hka.finetune(model, aux, **{keyword: lambda info: chosen})
        assert {info.stack_shape for info in jax.tree.leaves(tuned.aux)} == {stack_shape}
        assert_identical(tuned.merge(hka.split(tuned.init(KEY, params))[0], params), params)
        (after,) = jax.tree.leaves(tuned.merge(like(tuned.aux, seed=1), params))
        np.testing.assert_array_equal((after != before).any((2, 3)), chosen)


def test_layerwise_rates_follow_each_layers_place_in_the_whole_stack():
    train = (where(name="b") & layers(0, 1, 2, 3)) | (WEIGHTS & layers(2))
    aux = hka.finetune(MODEL, AUX, train=train, lora=WEIGHTS & layers(1, 3)).aux
    tx = optim.layerwise_decay(aux, 0.5, blocks=Block)
    ones = jax.tree.map(lambda info: np.ones(info.shape), aux)
    rates = {
        n: [layer.mean() for layer in x] for n, x in tx.update(ones, tx.init(ones))[0][UP].items()
    }
    assert rates == {
        "b": [0.125, 0.25, 0.5, 1],
        "w": [0.5],
        "w_lora_a": [0.25, 1],
        "w_lora_b": [0.25, 1],
    }


def test_freeze_takes_part_of_a_stack():
    adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1, weight_decay=0.1))
    aux, params = {UP: AUX[UP]}, {UP: PARAMS[UP]}
    tx = optim.freeze(adamw, aux, ~layers(2, 3))
    grads = jax.tree.map(lambda x: x.at[0].set(jnp.nan).at[1].set(100), like(params))
    new = optax.apply_updates(params, jax.jit(tx.update)(grads, tx.init(params), params)[0])
    part = lambda tree, rows: jax.tree.map(lambda x: x[rows], tree)
    assert_identical(part(new, slice(2)), part(params, slice(2)))
    upper, upper_grads = part((params, grads), slice(2, 4))
    expected = optax.apply_updates(upper, adamw.update(upper_grads, adamw.init(upper), upper)[0])
    for name, value in expected[UP].items():
        np.testing.assert_allclose(new[UP][name][2:], value, atol=1e-6)


def test_other_functions_refuse_part_of_a_stack():
    for refuse in (hka.mask, lambda aux, selector: hka.retag(aux, selector, a=1)):
        with pytest.raises(TypeError, match=r"some layers of 'stack/.*finetune"):
            refuse(AUX, layers(1))
    with pytest.raises(TypeError, match=r"shape \(4,\) where the stack axes are \(\)"):
        hka.finetune(MODEL, AUX, train=lambda info: np.arange(4) > 1)


def test_other_base_parameters_do_not_compile_the_step_again():
    tuned = hka.finetune(MODEL, AUX, lora=where(path="head/w"))
    apply = jax.jit(chex.assert_max_traces(lambda *args: tuned.apply(*args), n=1))
    first, second = (apply(like(tuned.aux), like(AUX, seed), TOKENS) for seed in (1, 2))
    assert not np.allclose(first, second)


def test_frozen_parameters_may_be_integers():
    def forward(x):
        codes = hk.get_parameter("codes", [3, 3], jnp.int8, jnp.ones)
        return hk.Linear(2, name="head")(x @ codes)

    model = hk.transform(forward)
    params, aux = model.init(KEY, X), hka.describe(model, X)
    tuned = hka.finetune(model, aux, lora=where(path="head/w"))
    trainable, _ = hka.split(tuned.init(KEY, params))
    grads = jax.grad(lambda t: tuned.apply(t, params, None, X).sum())(trainable)
    assert grads["head"]["w_lora_b"].any()
    with pytest.raises(TypeError, match="'~/codes' holds int8"):
        hka.finetune(model, aux, train=where(name="codes"))


class Stage(hk.Module):
    def __call__(self, x, is_training):
        x = hk.BatchNorm(True, True, 0.9)(hk.Linear(3)(x), is_training)
        return hk.BatchNorm(False, False, 0.9, name="bare")(x, is_training=is_training)


def two_stages(x, first_trains=True):
    hk.set_state("calls", hk.get_state("calls", [], init=jnp.zeros) + 1)
    return Stage(name="second")(Stage(name="first")(x, first_trains), True)


@pytest.mark.parametrize("prepare", [lambda apply: apply, jax.jit])
def test_a_frozen_batch_norm_keeps_its_statistics(prepare):
    plain = hk.transform_with_state(two_stages)
    params, state = plain.init(KEY, X)
    _, state = plain.apply(params, state, None, normal(6, 3, seed=1))
    model = hk.TransformedWithState(plain.init, prepare(plain.apply))
    _, all_updated = model.apply(params, state, None, X)  # This fills the cache of `jit`.

    aux = hka.describe(plain, X)
    tuned = hka.finetune(model, aux, train=where(path="second/*"), lora=where(path="first/*/w"))
    y, new = tuned.apply(hka.split(tuned.init(KEY, params))[0], params, state, None, X)
    expected, expected_state = plain.apply(params, state, None, X, first_trains=False)
    np.testing.assert_allclose(y, expected, atol=1e-4)
    for module, bundle in new.items():
        if module.startswith("first"):
            assert_identical(bundle, state[module])
        else:
            for name, value in bundle.items():
                np.testing.assert_allclose(value, expected_state[module][name], atol=1e-4)
    assert new["~"]["calls"] == state["~"]["calls"] + 1
    assert_identical(model.apply(params, state, None, X)[1], all_updated)


def test_a_frozen_batch_norm_inside_a_lift():
    def forward(x):
        for name in "ab":
            lift = lambda init, name=name: hk.lift_with_state(init, name=name)
            x = lifted_with_state(lift, x, lambda x: hk.Linear(3)(x))
        return x

    model = hk.transform_with_state(forward)
    (params, state), aux = model.init(KEY, X), hka.describe(model, X)

    def new_state(train):
        tuned = hka.finetune(model, aux, train=train)
        return tuned.apply(hka.split(tuned.init(KEY, params))[0], params, state, KEY, X)[1]

    assert_identical(new_state(WEIGHTS), state)
    with pytest.raises(ValueError, match="a/batch_norm', 'b/batch_norm"):
        new_state(where(path="b/*"))


def test_an_adapter_file_is_small_and_fits_only_its_own_setup(tmp_path):
    tuned = hka.finetune(MODEL, AUX, lora=WEIGHTS & layers(2, 3), rank=2, alpha=4)
    trainable, path = like(tuned.aux), tmp_path / "adapter.safetensors"
    hka.save(path, trainable, tuned.aux)
    assert_identical(hka.load(path)[0], trainable)
    assert_identical(hka.restore(path, tuned.aux).params, trainable)
    assert path.stat().st_size < sum(x.nbytes for x in jax.tree.leaves(PARAMS)) / 2

    for options in ({"rank": 2}, {"rank": 4, "alpha": 8}):
        with pytest.raises(ValueError, match="`rank` and `alpha` that made it"):
            hka.finetune(MODEL, AUX, lora=WEIGHTS & layers(2, 3), **options).merge(
                trainable, PARAMS
            )
    lower = hka.finetune(MODEL, AUX, lora=WEIGHTS & layers(0, 1), rank=2, alpha=4)
    with pytest.raises(ValueError, match=r"holds the layers \(\(2,\), \(3,\)\)"):
        hka.restore(path, lower.aux)
    wider = like(hka.describe(hk.transform(transformer(32, 4, stacked=True)), TOKENS))
    with pytest.raises(ValueError, match="does not fit"):
        tuned.merge(trainable, wider)
    with pytest.raises(ValueError, match="different parameters"):
        tuned.merge(PARAMS, trainable)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Nothing would be trained"),
        ({"train": where(path="head")}, "Did you mean 'head/\\*'"),
        ({"lora": HEAD}, "fan axes of head/b"),
        ({"train": HEAD, "lora": WEIGHTS}, "Both `train` and `lora` select head/w"),
        ({"train": layers(2), "lora": WEIGHTS & layers(1, 2)}, "Both `train` and `lora`"),
        ({"lora": WEIGHTS, "rank": 0}, "`rank` must be"),
        ({"lora": WEIGHTS, "alpha": float("nan")}, "`alpha` must be"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        hka.finetune(MODEL, AUX, **options)


def test_several_apply_functions_and_own_aux():
    def networks():
        actor, critic = hk.Linear(2, name="actor"), hk.Linear(1, name="critic")
        return lambda x: (actor(x), critic(x)), {"actor": actor, "critic": critic}

    model = hka.wrap(hk.multi_transform(networks), lambda ctx: (hka.infer(ctx), ctx.name))
    params, aux = hka.split(model.init(KEY, X))
    tuned = hka.finetune(model, aux, lora=WEIGHTS)
    assert tuned.aux["actor"]["w_lora_a"][1] == "w"
    trainable = like(hka.split(tuned.init(KEY, params))[0])
    for name, apply in tuned.apply.items():
        expected = model.apply[name](tuned.merge(trainable, params), None, X)
        np.testing.assert_allclose(apply(trainable, params, None, X), expected, atol=1e-5)


def test_under_mup_the_output_is_right_and_the_factors_get_no_rate():
    mlp = lambda width: hk.transform(lambda x: hk.nets.MLP([width, width, 2])(x))
    model = hka.mup.wrap(mlp(16), hka.describe(mlp(4), X), where(path="*linear_2/*"))
    aux = hka.describe(model, X)
    tuned = hka.finetune(model, aux, lora=WEIGHTS)
    trainable, params = like(tuned.aux), like(aux)
    expected = model.apply(tuned.merge(trainable, params), None, X)
    np.testing.assert_allclose(tuned.apply(trainable, params, None, X), expected, rtol=1e-3)
    with pytest.raises(ValueError, match="no rule for LoRA"):
        hka.mup.adam(tuned.aux, 0.1)
