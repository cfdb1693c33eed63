"""`tag`, `retag`, `where`, `mask` and `summary`."""

import itertools
import random

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import haiku_aux as hka
from haiku_aux import where
from tests.models import (
    KEY,
    TOKENS,
    Block,
    assert_identical,
    build,
    describe,
    flat,
    normal,
    transformer,
)
from tests.situations import layer

X = normal(2, 3)


def chosen(aux, selector):
    return {path for path, yes in flat(hka.mask(aux, selector)).items() if yes}


def mixed(x):
    with hka.tag(group="body"):
        x = hk.LayerNorm(-1, True, False)(layer(x))
    return x * hk.get_parameter("gate", [3], init=jnp.ones)


@pytest.fixture(scope="module")
def aux():
    return describe(mixed, X)


def tagged(*names, **fields):
    def body(x):
        with hka.tag(*names, **fields):
            return layer(x)

    return hk.transform(lambda x: hk.layer_stack(2, name="s")(body)(x))


def retagged(*names, **fields):
    aux = hka.describe(hk.transform(lambda x: hk.layer_stack(2, name="s")(layer)(x)), X)
    return hka.retag(aux, where(name=names or ("w", "b")), **fields)


BOTH = pytest.mark.parametrize(
    "apply", [lambda *n, **f: hka.describe(tagged(*n, **f), X), retagged]
)


@BOTH
def test_axes_are_those_of_one_layer(apply):
    aux = apply("w", fan_in_axes=-1, fan_out_axes=[0], axes=["a", None], lr=2)["s/linear"]
    w = aux["w"]
    assert (w.fan_in_axes, w.fan_out_axes, w.axes) == ((2,), (1,), (None, "a", None))
    assert (w.tags, aux["b"].tags) == ({"lr": 2}, {})
    assert apply("w", role="norm")["s/linear"]["w"].fan_in is None


@BOTH
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"role": "wieght"}, "Did you mean 'weight'"),
        ({"axes": ("a",)}, "one name or None"),
        ({"axes": "ab"}, "tuple of names"),
        ({"fan_in_axes": 2}, "out of range"),
        ({"fan_in_axes": -3}, "out of range"),
        ({"fan_in_axes": 1}, "overlap"),
        ({"fan_in_axes": (0, -2)}, "twice"),
        ({"fan_in_axes": "in"}, "whole numbers"),
        ({"role": "bias", "fan_in_axes": 0}, "no fan axes"),
        ({"a": np.ones(2)}, "beside the Info"),
        ({"a": [{"b": jnp.ones(2)}]}, "beside the Info"),
        ({"a": lambda: 1}, "beside the Info"),
    ],
)
def test_bad_fields_raise_with_the_path(apply, fields, message):
    with pytest.raises((ValueError, TypeError), match=message) as error:
        apply("w", **fields)
    assert "s/linear/w" in str(error.value)


def test_tags_are_immutable_snapshots_that_tell_types_apart():
    sizes = [1, {"a": [2]}]
    tags = retagged(sizes=sizes)["s/linear"]["w"].tags
    sizes[1]["a"].append(3)
    assert tags == {"sizes": (1, {"a": (2,)})}
    with pytest.raises(TypeError):
        tags["sizes"] = 1
    assert retagged(a=1) != retagged(a=True)


def test_the_inner_tag_wins_and_tags_alone_do_nothing():
    def forward(x):
        with hka.tag(a="outer", b="outer"), hka.tag(a="inner"):
            module = hk.Linear(3)
        return module(x)

    assert describe(forward, X)["linear"]["w"].tags == {"a": "inner", "b": "outer"}
    assert_identical(hk.transform(forward).init(KEY, X), hk.transform(layer).init(KEY, X))
    with pytest.raises(TypeError, match="at least one field"):
        hka.describe(tagged("frozen"), X)


def test_each_condition():
    aux = describe(transformer(depth=1), TOKENS)
    paths = set(flat(aux))
    assert chosen(aux, where()) == paths
    assert chosen(aux, where(path="block/*/b")) == {
        p for p in paths if p[:6] == "block/" and p[-2:] == "/b"
    }
    assert chosen(aux, where(within=Block)) == {p for p in paths if p.startswith("block/")}
    assert chosen(aux, where(module=(hk.Embed, Block))) == {"embed/embeddings"}
    assert chosen(aux, where(module=hk.Module)) == paths
    assert chosen(aux, where(role=["bias", "norm"], name="offset")) == {
        p for p in paths if "offset" in p
    }
    assert chosen(aux, (lambda i: i.shape[-1] == 24) & ~where(role="bias")) == {"head/w"}


@pytest.mark.parametrize("seed", range(40))
def test_random_formulas_answer_only_what_every_role_would(aux, seed):
    rng = random.Random(seed)
    roles = ["weight", "bias", "norm", "embedding", "other"]

    def formula(depth):
        if not depth:
            key, value = rng.choice(
                [("role", rng.choice(roles)), ("name", rng.choice(["w", "gate"]))]
            )
            return where(**{key: value}), lambda facts: facts[key] == value
        (a, f), (b, g) = formula(depth - 1), formula(rng.randrange(depth))
        return rng.choice(
            [
                (a & b, lambda x: f(x) and g(x)),
                (a | b, lambda x: f(x) or g(x)),
                (~a, lambda x: not f(x)),
            ]
        )

    selector, truth = formula(2)
    try:
        answers = flat(hka.mask(aux, selector))
    except ValueError as error:
        assert "~/gate" in str(error) and "role=" in repr(selector)
        return
    for (path, info), role in itertools.product(flat(aux).items(), roles):
        facts = {"name": info.name, "role": role if info.role == "unknown" else info.role}
        assert answers[path] is truth(facts)


@pytest.mark.parametrize(
    "selector",
    [
        where(role="weight"),
        ~where(role="bias"),
        where(role="weight") | where(name="b"),
        lambda info: info.role == "weight",
        lambda info: info.role == "weight" and info.fan_in > 1,
    ],
)
def test_an_answer_that_hangs_on_an_unknown_role_raises(aux, selector):
    with pytest.raises(
        ValueError, match=r"~/gate.*infer_from_use.*retag\(aux, hka.where\(path='~/gate'"
    ):
        hka.mask(aux, selector)
    assert "linear/w" in chosen(hka.retag(aux, where(path="~/gate"), role="other"), selector)


def test_answers_that_do_not_hang(aux):
    assert (
        chosen(aux, where(role="unknown"))
        == chosen(aux, lambda i: i.role == "unknown")
        == {"~/gate"}
    )
    assert chosen(aux, where(role="weight", group="body")) == {"linear/w"}
    assert chosen(aux, where(role="weight") | where(name="gate")) == {"linear/w", "~/gate"}
    assert chosen({"m": {"a": None, "b": np.float32(2)}}, lambda v: v is not None and v > 1) == {
        "m/b"
    }


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda aux: hka.mask(aux, ~where(gruop="body")), "Did you mean 'group'"),
        (lambda aux: hka.mask(aux, where(name="w") & where(rol="bias")), "Did you mean 'role'"),
        (lambda aux: where(role="biass"), "Did you mean 'bias'"),
        (lambda aux: hka.retag(aux, where(path="linaer/w"), a=1), "Did you mean 'linear/w'"),
        (lambda aux: hka.retag(aux, where(group="bdy"), a=1), "Did you mean 'body'"),
        (lambda aux: hka.retag(aux, where(module=hk.GRU), a=1), "matches no parameter"),
        (lambda aux: hka.mask(aux, lambda info: info.size), "(?s)bool.*linear/w"),
        (lambda aux: hka.mask(aux, lambda info: None), "bool"),
        (lambda aux: hka.mask({"m": {"w": 1}}, where(name="w")), r"Info.*m/w \(int\)"),
        (lambda aux: hka.mask(aux, "weight"), "hka.where"),
        (lambda aux: where(module="linear"), "a class"),
        (lambda aux: where(name="w") or where(name="b"), "&"),
    ],
)
def test_selectors_fail_loudly(aux, mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake(aux)


@pytest.mark.parametrize("adamw", [optax.adamw, optax.inject_hyperparams(optax.adamw)])
def test_a_mask_plugs_into_adamw(adamw):
    _, params, aux = build(transformer(depth=1), TOKENS)
    tx = adamw(0.5, weight_decay=0.5, mask=hka.mask(aux, where(role="weight")))
    updates, _ = jax.jit(tx.update)(optax.tree.zeros_like(params), tx.init(params), params)
    for path, update in flat(updates).items():
        np.testing.assert_allclose(update, -0.25 * flat(params)[path] * path.endswith("/w"))


def test_labels_plug_into_partition():
    _, params, aux = build(layer, X)
    labels = jax.tree.map(lambda info: info.role, aux)
    tx = optax.partition({"weight": optax.scale(2), "bias": optax.scale(3)}, labels)
    updates, _ = tx.update(optax.tree.ones_like(params), tx.init(params))
    assert {name: u.mean() for name, u in updates["linear"].items()} == {"w": 2, "b": 3}


def test_summary_text(aux):
    text = str(hka.summary(aux, lr=lambda i: 1 / i.size, body=hka.mask(aux, where(group="body"))))
    rows = [line.split() for line in text.splitlines()]
    assert rows[2] == [
        "linear/w",
        "weight",
        "(3,",
        "3)",
        "3",
        "3",
        "9",
        "group=body",
        "0.1111",
        "True",
    ]
    assert [row[0] for row in rows[2:6]] == ["linear/w", "linear/b", "layer_norm/scale", "~/gate"]
    assert rows[-2:] == [["unknown", "1", "3", "16.7%"], ["total", "4", "18", "100.0%"]]
    assert "2 x (3, 3)" in str(hka.summary(retagged(a=1)))
    assert str(hka.summary({"m": {"w": ("a", 1)}})).split()[-3:] == ["m/w", "('a',", "1)"]
    assert str(hka.summary({})) == "No parameters."


def test_summary_keeps_users_text_as_text(aux):
    evil = "<script>alert(1)</script>\x1b[2J\n"
    table = hka.summary({evil: {"w": evil}}, **{"<b>": lambda v: v})
    assert "<script>" not in table._repr_html_() and "<b>" not in table._repr_html_()
    assert table._repr_html_().count("&lt;script&gt;") == 3
    assert "\x1b" not in str(table) and len(str(table).splitlines()) == 3


def tagged_transformer(ids):
    with hka.tag(group="body", sizes=(1, 2)):
        x = transformer(depth=1)(ids)
    with hka.tag(group="extra", depth=3):
        return hk.Linear(2, name="extra")(x)


RICH = describe(tagged_transformer, TOKENS)
WORDS = {
    "path": ["head/*", "block/up/w", "*layer_norm*", "extra/b", "embed/embeddings"],
    "name": ["w", "b", "scale", "offset", "embeddings"],
    "group": ["body", "extra"],
    "role": ["weight", "bias", "norm"],
}
TAKERS = [
    hka.mask,
    lambda aux, selector: hka.retag(aux, selector, note=1),
    lambda aux, selector: hka.summary(aux, chosen=selector),
    lambda aux, selector: hka.mask(aux, lambda info: selector(info)),
    lambda aux, selector: hka.optim.freeze(optax.sgd(1), aux, selector),
    lambda aux, selector: hka.optim.muon(aux, 1, readout=selector),
    lambda aux, selector: hka.optim.scale_by(aux, lambda info: 0.1 if selector(info) else 1),
    lambda aux, selector: hka.optim.per_parameter(aux, lambda i: optax.scale(selector(i))),
    lambda aux, selector: hka.mup.wrap(hk.transform(layer), aux, selector),
]


@pytest.mark.parametrize("seed", range(60))
def test_a_selector_with_one_part_misspelt_never_answers(seed):
    rng = random.Random(seed)

    def misspelt(word):
        at = rng.choice([index for index, letter in enumerate(word) if letter.isalpha()])
        return word[:at] + rng.choice(["q" + word[at], word[at].upper()]) + word[at + 1 :]

    def condition(has_typo):
        key = rng.choice(list(WORDS))
        options = rng.sample(WORDS[key], rng.randint(1, 2))
        if has_typo and rng.random() < 0.2:
            key = misspelt(key)
        elif has_typo:
            options[-1] = misspelt(options[-1])
        return where(**{key: tuple(options) if len(options) > 1 else options[0]})

    def formula(depth, has_typo):
        if not depth:
            return condition(has_typo)
        first, second = formula(depth - 1, has_typo), formula(rng.randrange(depth), False)
        return rng.choice([first & second, second | first, ~first, second & ~first])

    hka.mask(RICH, formula(2, has_typo=False))
    for take in TAKERS:
        with pytest.raises(ValueError, match=r"No parameter has|There is no role"):
            take(RICH, formula(rng.randrange(3), has_typo=True))


def test_a_module_given_as_a_path_gets_the_glob_that_was_meant():
    with pytest.raises(ValueError, match=r"Did you mean 'head/\*'"):
        hka.mask(RICH, ~where(path="head"))


def test_optional_lifts_the_check_for_its_own_part_alone():
    absent = where(path="decoder/*", colour="red").optional()
    assert chosen(RICH, absent | where(path="head/*")) == {"head/w", "head/b"}
    assert chosen(RICH, ~absent) == set(flat(RICH))
    assert hka.retag(RICH, absent, note=1) == RICH
    assert chosen(RICH, where(role="other") | where(module=hk.GRU)) == set()
    with pytest.raises(ValueError, match="'haed/"):
        hka.mask(RICH, absent | where(path="haed/*"))


def test_a_tuple_of_tag_values_lists_alternatives_or_is_the_value():
    assert chosen(RICH, where(group=("body", "extra"))) == set(flat(RICH))
    assert chosen(RICH, where(sizes=(1, 2))) == chosen(RICH, where(group="body"))
    both = hka.retag(RICH, where(group="extra"), sizes=1)
    with pytest.raises(ValueError, match=r"sizes=\(\(1, 2\),\)"):
        hka.mask(both, where(sizes=(1, 2)))
    assert chosen(both, where(sizes=((1, 2),))) == chosen(RICH, where(group="body"))


def test_a_class_that_has_moved_is_refused_and_can_be_named():
    moved = type("Block", (hk.Module,), {"__module__": "elsewhere"})
    with pytest.raises(ValueError, match=r"pass the string 'tests\.models\.Block'"):
        hka.mask(RICH, where(within=moved))
    with pytest.raises(ValueError, match=r"tests\.models\.Block"):
        hka.optim.layerwise_decay(RICH, 0.5, blocks=moved)
    assert chosen(RICH, where(within="tests.models.Block")) == chosen(RICH, where(within=Block))
    with pytest.raises(ValueError, match=r"Did you mean 'tests\.models\.Block'"):
        hka.mask(RICH, where(within="tests.models.Blok"))


@pytest.mark.parametrize("names", [("weight",), ("w", "bias"), ("scale",)])
def test_a_name_given_to_tag_must_be_created_in_its_block(names):
    def forward(x):
        with hka.tag(*names, note=1):
            x = layer(x)
        return hk.LayerNorm(-1, True, True)(x)

    with pytest.raises(ValueError, match=f"No parameter named '{names[-1]}'"):
        describe(forward, X)


def test_a_tag_may_be_entered_again_and_cover_a_later_call():
    def forward(x):
        shared = hk.Linear(3, name="shared")
        with hka.tag("w", note="later"):
            later = hk.Linear(3, name="later")
        for _ in range(2):
            with hka.tag("b", note="shared"):
                x = hk.layer_stack(2)(layer)(shared(x))
        return later(x)

    assert chosen(describe(forward, X), where(note="later")) == {"later/w"}


def test_a_weight_without_fan_axes_has_no_fan_to_read(aux):
    tagged = hka.retag(aux, where(name="gate"), role="weight")
    with pytest.raises(ValueError, match=r"~/gate.*fan_in_axes"):
        hka.optim.scale_by(tagged, lambda info: 1 / info.fan_in if info.fan_in else 1)
    assert "~/gate" in str(hka.summary(tagged))
