"""`infer_from_use`. `python -m tests.test_use` prints its score."""

import collections
import functools
import itertools
import random
import re
import string

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import haiku_aux as hka
from haiku_aux._info import infer
from tests.catalogue import CALLS
from tests.models import flat, normal, ordered
from tests.research_models import RESEARCH_MODELS, Layer
from tests.styles import STYLES, B, D, T, dense, p

ARGS = normal(B, T, D), np.zeros((B, T), np.int32)


def inferred(forward, *args):
    model = hk.transform_with_state(forward)
    return hka.infer_from_use(hka.describe(model, *args), model, *args)


def facts(info):
    return info.role, info.fan_in_axes, info.fan_out_axes


@functools.cache
def verdicts(style):
    return score(inferred(STYLES[style], *ARGS))


def score(aux):
    result = {}
    for info in ordered(aux):
        if info.source == "rule":
            continue
        name = info.name.partition(".")[0]
        role, *fans = name.removeprefix("maybe_").split("_")
        axes = [tuple(int(a) + len(info.stack_shape) for a in fan) for fan in fans or ["", ""]]
        if info.role != "unknown":
            result[info.path] = "right" if facts(info) == (role, *axes) else "wrong"
        elif role != "other" and role in info.ruled_out:
            result[info.path] = "wrong"
        elif name == "other":
            result[info.path] = "no weight" if "weight" in info.ruled_out else "missed"
        else:
            result[info.path] = "undecidable" if name.startswith("maybe") else "missed"
    return result


@pytest.mark.parametrize("style", STYLES)
def test_each_style_is_read_correctly(style):
    assert verdicts(style)
    assert {path: v for path, v in verdicts(style).items() if v in ("wrong", "missed")} == {}


@pytest.mark.parametrize("style", STYLES)
def test_no_answer_depends_on_the_size_of_the_example(style):
    def answers(batch):
        aux = inferred(STYLES[style], np.ones((batch, T, D), "f4"), np.zeros((batch, T), "i4"))
        return [(*facts(info), info.ruled_out, info.stack_kinds) for info in ordered(aux)]

    other_size = random.Random(style).choice([D, T, 64, 1000])
    assert answers(1) == answers(other_size)


# Their use does not tell: a free-standing bias, and a one-hot lookup.
UNDECIDABLE = {"Bias", "Embed-one-hot"}


@pytest.mark.parametrize(
    "name", [n for n in CALLS if n not in ("ResNet101", "ResNet152", "ResNet200")]
)
def test_agrees_with_the_class_rules(name, monkeypatch):
    forward, x = CALLS[name]
    by_rule = flat(hka.describe(hk.transform_with_state(forward), x))
    monkeypatch.setattr(infer, "rules", {})
    for path, info in flat(inferred(forward, x)).items():
        assert info.source != "rule"
        assert facts(info) == (("unknown", (), ()) if name in UNDECIDABLE else facts(by_rule[path]))


@pytest.mark.parametrize("seed", range(25))
def test_random_contractions(seed):
    rng = random.Random(seed)
    letters = string.ascii_lowercase
    size = {letter: rng.randint(2, 3) for letter in letters}
    shuffled = lambda text: "".join(rng.sample(text, len(text)))
    inputs, outputs = "ijk"[: rng.randint(1, 3)], "opq"[: rng.randint(1, 3)]
    x, stored, used, y = map(
        shuffled, ["ab" + inputs, inputs + outputs, inputs + outputs, "ab" + outputs]
    )

    def forward(value):
        w = p("w", *map(size.get, stored)).transpose([stored.index(c) for c in used])
        result = jnp.einsum(f"{x},{used}->{y}", value, w.astype(jnp.bfloat16))
        bias = p("b", *[size[c] if c in outputs else 1 for c in y])
        return result + bias, jnp.einsum(f"{used},{x}->{y}", w, value) + p(
            "pos", *[size[c] if c != "a" else 1 for c in y]
        )

    aux = inferred(forward, normal(*map(size.get, x)))["~"]
    axes = lambda group: tuple(sorted(map(stored.index, group)))
    assert facts(aux["w"]) == ("weight", axes(inputs), axes(outputs))
    assert (aux["b"].role, aux["pos"].role) == ("bias", "embedding")


def test_rules_and_tags_are_never_overridden():
    cases = {
        "other": ({"role": "other"}, ("other", (), ())),
        "unknown": ({"role": "unknown"}, ("unknown", (), ())),
        "against": ({"fan_in_axes": 1}, ("unknown", (1,), ())),
        "role_only": ({"role": "weight"}, ("weight", (0,), (1,))),
        "free": ({"note": 1}, ("weight", (0,), (1,))),
    }

    def forward(x):
        for name, (fields, _) in cases.items():
            with hka.tag(**fields):
                x = x @ p(name, D, D)
        return x @ hk.Embed(D, D).embeddings

    aux = inferred(forward, ARGS[0])
    assert {name: facts(info) for name, info in aux["~"].items()} == {
        n: c[1] for n, c in cases.items()
    }
    assert aux["embed"]["embeddings"].role == "embedding"
    assert [
        line.split()[0] for line in str(hka.summary(aux)).splitlines() if "from use" in line
    ] == ["~/free"]


@pytest.mark.parametrize(("stateful", "rng"), list(itertools.product([False, True], repeat=2)))
def test_every_calling_convention_and_nothing_allocated(stateful, rng):
    def forward(x, mode, *, train):
        assert (mode, train) == ("text", True)
        return {"y": dense(x, 10**6), "label": mode}

    model = (hk.transform_with_state if stateful else hk.transform)(forward)
    model = hka.wrap(model if rng else hk.without_apply_rng(model))
    args = jax.ShapeDtypeStruct((1, 10**6), jnp.float32), "text"
    aux = hka.infer_from_use(hka.describe(model, *args, train=True), model, *args, train=True)
    assert [info.role for info in ordered(aux)] == ["weight", "bias"]


def test_a_multi_transform_needs_one_apply():
    model = hk.multi_transform(lambda: (dense, (dense,)))
    aux = hka.describe(model, ARGS[0])
    with pytest.raises(TypeError, match=r"model\.apply\[0\]"):
        hka.infer_from_use(aux, model, ARGS[0])
    one = hk.Transformed(model.init, model.apply[0])
    assert ordered(hka.infer_from_use(aux, one, ARGS[0]))[0].role == "weight"


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("name", RESEARCH_MODELS)
def test_research_models_need_no_tag(name, stacked):
    aux = inferred(functools.partial(RESEARCH_MODELS[name], stacked=stacked), ARGS[1])
    assert set(score(aux).values()) <= {"right", "no weight"}
    decay = flat(hka.mask(aux, hka.where(role="weight")))
    assert decay == {path: "/weight" in path for path in flat(aux)}

    ones = jax.tree.map(lambda info: np.ones(info.shape, "f4"), aux)
    state = jax.eval_shape(hka.optim.muon(aux, 0.1, readout=None).init, ones)
    momenta = flat(optax.tree.get(state.inner_states["muon"], "mu"))
    assert {path: hasattr(leaf, "shape") for path, leaf in momenta.items()} == decay

    tx = hka.optim.layerwise_decay(aux, 0.5, blocks=Layer)
    rates = flat(tx.update(ones, tx.init(ones))[0])
    for info in ordered(aux):
        layers = (
            [0, 1, 2]
            if stacked
            else [int(n or 0) for n in re.findall(r"^layer_?(\d?)/", info.path)]
        )
        if hka.where(within=Layer)(info):
            assert np.unique(rates[info.path]).tolist() == [0.5 ** (3 - layer) for layer in layers]


def test_a_gain_is_no_weight_but_may_be_a_norm():
    aux = inferred(STYLES["layer_scale"], *ARGS)
    for selector in hka.where(role=("weight", "embedding")), lambda info: info.role == "weight":
        assert [p for p, chosen in flat(hka.mask(aux, selector)).items() if chosen] == [
            "~/weight_0_1."
        ]
    with pytest.raises(ValueError, match=r"~/other\.a \(it multiplies activations"):
        hka.mask(aux, hka.where(role="norm"))
    assert hka.from_json(hka.to_json(aux)) == aux
    assert "unknown (no weight)" in str(hka.summary(aux))


@pytest.mark.parametrize(
    ("style", "reason"),
    [("unused", "it is unused"), ("stopped_by_an_operation", "the operation 'lu'")],
)
def test_the_error_says_why_a_role_stayed_unknown(style, reason):
    with pytest.raises(ValueError, match=f"{reason}.* 64 elements") as error:
        hka.mask(inferred(STYLES[style], *ARGS), hka.where(role="weight"))
    assert "infer_from_use" not in str(error.value)


@pytest.mark.parametrize("axis", [None, "batch"])
def test_it_takes_the_arguments_of_an_apply_that_does_not_train(axis):
    def forward(x, is_training):
        norm = hk.BatchNorm(True, True, 0.9, cross_replica_axis=None if is_training else axis)
        return hk.layer_stack(2)(lambda x: dense(hk.BatchNorm(True, True, 0.9)(x, is_training)))(
            norm(dense(x), is_training=is_training)
        )

    model = hk.transform_with_state(forward)
    aux = hka.infer_from_use(hka.describe(model, ARGS[0], True), model, ARGS[0], False)
    assert set(score(aux).values()) == {"right"}


if __name__ == "__main__":
    print(
        len(STYLES), "styles:", collections.Counter(v for s in STYLES for v in verdicts(s).values())
    )


def test_a_jitted_apply_with_state_is_left_as_it_was():
    def forward(x):
        shift = hk.get_state("shift", [3], init=jnp.ones)
        return (x + shift) @ hk.get_parameter("w", [3, 2], init=jnp.ones)

    plain, x = hk.transform_with_state(forward), jnp.ones((1, 3))
    model = hk.TransformedWithState(plain.init, jax.jit(plain.apply))
    for _ in range(2):
        assert hka.infer_from_use(hka.describe(model, x), model, x)["~"]["w"].role == "weight"
    params, _ = plain.init(None, x)
    assert model.apply(params, {}, jax.random.key(0), x)[0].tolist() == [[6, 6]]
