"""`ParamAndAux`, `split`, `merge` and `pack`."""

import collections
import copy
import dataclasses
import enum
import functools
import pickle
import random

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import haiku_aux as hka

Pair = collections.namedtuple("Pair", "a b")
Colour = enum.Enum("Colour", "RED GREEN")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scale:
    value: jax.Array
    unit: object = dataclasses.field(metadata={"static": True})

    def times(self, x):
        return self.value * x


@chex.dataclass(frozen=True)
class Group:
    scale: Scale
    name: str


@jax.tree_util.register_pytree_node_class
class ByHand:
    def __init__(self, name):
        self.name = name

    def tree_flatten(self):
        return (), {"name": self.name}

    @classmethod
    def tree_unflatten(cls, data, children):
        return cls(**data)


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


@dataclasses.dataclass
class Mutable:
    value: object


class Plain:
    def __init__(self, value):
        self.value = value


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class Hashed(Plain):
    def __eq__(self, other):
        return self.value == other.value

    def __hash__(self):
        return hash(self.value)


def tree(value):
    return {"layer": {"w": value}}


def random_value(rng, depth=2):
    atoms = [None, 0, 1, True, 1.0, "s", (), {}, [], Frozen(1), {1}, Colour.RED]
    if not depth or rng.random() < 0.4:
        return rng.choice(atoms)
    a, b = random_value(rng, depth - 1), random_value(rng, depth - 1)
    return rng.choice([(a,), (a, b), [a, b], {"k": a}, {"j": a, "k": b}, Pair(a, b)])


@pytest.mark.parametrize("seed", range(30))
def test_random_aux_comes_back_whole(seed):
    rng = random.Random(seed)
    sizes = [rng.randrange(4) for _ in range(rng.randrange(4))]
    aux = {f"m{i}": {f"p{j}": random_value(rng) for j in range(n)} for i, n in enumerate(sizes)}
    params = {m: {n: rng.random() for n in bundle} for m, bundle in aux.items()}
    boxed = hka.merge(params, aux)
    assert repr(hka.split(boxed)) == repr((params, aux))
    assert repr(hka.split(jax.jit(lambda b: b)(boxed))[1]) == repr(aux)
    assert repr(hka.unpack(jax.jit(lambda p: p)(hka.pack(aux)))) == repr(aux)


def distinct_values():
    """Each call makes new objects, equal to those of the last call and unlike each other."""
    atoms = [1, True, 1.0, 0.0, -0.0, float("nan"), "1", b"1", None, np.float32(1), np.int32(1)]
    boxes = [
        lambda v: v,
        lambda v: (v,),
        lambda v: [v],
        lambda v: {"k": v},
        lambda v: {v: 0},
        lambda v: {v},
        lambda v: frozenset([(v,)]),
        Frozen,
        ByHand,
        lambda v: Scale(0, v),
        lambda v: functools.partial(max, v),
    ]
    others = [Colour.RED, Colour.GREEN, jnp.float32, np.dtype("float32"), jax.nn.relu, jnp.add]
    return [box(atom) for box in boxes for atom in atoms] + others + [jax.P("x"), optax_like]


def optax_like(step):
    return step


@pytest.mark.parametrize("carry", [lambda v: hka.pack(tree(v)), lambda v: hka.ParamAndAux(0.0, v)])
def test_equal_aux_never_retraces_and_different_aux_always_does(carry):
    traces = []
    function = jax.jit(lambda _: traces.append(None))
    for count, value in enumerate(distinct_values(), 1):
        function.trace(carry(value))
        assert len(traces) == count, value
    for value in distinct_values():
        function.trace(carry(value))
        assert len(traces) == count, value


def test_static_aux_makes_no_array():
    aux = {"a": {"w": 0.5, "b": np.float64(2), "c": ("x", 1)}}
    assert jax.tree.leaves(hka.pack(aux)) == []
    assert hka.unpack(pickle.loads(pickle.dumps(hka.pack(aux)))) == aux


def test_registered_classes_pass_through_jit_grad_and_pmap():
    packed = hka.pack(tree(Group(scale=Scale(jnp.asarray(2.0), "metre"), name="head")))

    def loss(packed, x):
        group = hka.unpack(packed)["layer"]["w"]
        assert (group.name, group.scale.unit) == ("head", "metre")
        return group.scale.times(x)

    assert jax.jit(loss)(packed, 3.0) == 6
    assert hka.unpack(jax.grad(loss)(packed, 3.0))["layer"]["w"].scale.value == 3
    assert jax.pmap(loss, in_axes=(None, 0))(packed, jnp.arange(4.0)).tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize(
    ("value", "fix"),
    [
        (Mutable(1), "frozen=True"),
        (Plain(1), "frozen=True"),
        (Slotted(1), "frozen=True"),
        (Hashed(1), "frozen=True"),
        ((1, Frozen(Plain(1))), "frozen=True"),
        (Scale(0, Plain(1)), "frozen=True"),
        (Frozen([1]), "tuple"),
        (Frozen(np.ones(2)), "register_dataclass"),
    ],
)
def test_pack_refuses_what_would_go_stale(value, fix):
    with pytest.raises(TypeError, match=f"layer/w.*{fix}"):
        hka.pack(tree(value))


def test_a_packed_set_is_a_snapshot():
    original = {1}
    packed = hka.pack(tree(original))
    original.add(2)
    hka.unpack(packed)["layer"]["w"].add(3)
    assert hka.unpack(packed) == tree({1})


@pytest.mark.parametrize("kind", [Mutable, Plain, Slotted, Hashed])
def test_jit_sees_a_mutation_of_boxed_aux(kind):
    aux = kind(1)
    box, function = hka.ParamAndAux(1.0, aux), jax.jit(lambda b: b.param * b.aux.value)
    assert function(box) == 1
    aux.value = 2
    assert function(box) == 2


def test_aux_may_refer_to_itself():
    aux = Plain(None)
    aux.value = [aux]
    assert jax.jit(lambda b: b)(hka.ParamAndAux(1.0, aux)).aux is aux


def test_a_box_is_immutable_and_can_be_copied():
    box = hka.ParamAndAux(1.0, {"a": [1]})
    for change in (lambda: setattr(box, "aux", 2), lambda: delattr(box, "param")):
        with pytest.raises(AttributeError, match="immutable"):
            change()
    box.aux["a"].append(2)
    for twin in (box, copy.deepcopy(box), pickle.loads(pickle.dumps(box))):
        assert (twin.param, twin.aux) == (1.0, {"a": [1]})


def test_a_box_keeps_its_structure_whatever_its_children_become():
    box = hka.ParamAndAux(jnp.ones(2), ("name", np.ones(3)))
    assert jax.tree.structure(jax.tree.map(lambda x: "text", box)) == jax.tree.structure(box)


def test_mistakes_say_what_to_do():
    boxed = tree(hka.ParamAndAux(1.0, 1))
    with pytest.raises(TypeError, match=r"\(params, state\)"):
        hka.split((boxed, {}))
    with pytest.raises(TypeError, match="no mapping under 'w'"):
        hka.split(boxed["layer"])
    with pytest.raises(ValueError, match=r"m/p0, .*m/p4 and 995 more.*default="):
        hka.split({"m": {f"p{i}": 0.0 for i in range(1000)}})
    with pytest.raises(ValueError, match=r"Only in params: layer/w.*Only in aux: layer/b"):
        hka.merge(tree(1.0), {"layer": {"b": 1}})
    with pytest.raises(TypeError, match=r"layer/w.*hka\.split"):
        hka.merge(boxed, tree(1))
    with pytest.raises(TypeError, match=r"hka\.unpack"):
        hka.merge(tree(1.0), hka.pack(tree(1)))
    with pytest.raises(TypeError, match=r"hka\.pack"):
        hka.unpack(tree(1))
