"""`split` and `merge`: between a tree of boxes and a pair of plain trees."""

import enum

import jax

from haiku_aux._errors import listing
from haiku_aux._tree.box import ParamAndAux, box
from haiku_aux._tree.paths import (
    DictTree,
    Tree,
    check_params_match_aux,
    items,
    map_paths,
    too_deep,
)


class _Default(enum.Enum):
    NONE_GIVEN = enum.auto()


class _Opaque:
    """Hides a value's structure: `tree_transpose` checks leaf counts only, and would mix it up."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value


def split(tree: Tree, default: object = _Default.NONE_GIVEN) -> tuple[DictTree, DictTree]:
    """Parts the result of an annotated `init` into `(params, aux)`.

    Each aux comes back whole, whatever it is. A parameter with no aux is an error, unless
    `default` gives one for it.

    >>> hka.split({"layer": {"w": hka.ParamAndAux(1.0, ("in", "out")), "b": 0.0}}, default=None)
    ({'layer': {'w': 1.0, 'b': 0.0}}, {'layer': {'w': ('in', 'out'), 'b': None}})
    """
    pairs, without_aux = [], []
    for path, leaf in items(tree, "tree"):
        if isinstance(leaf, ParamAndAux):
            pairs.append((_Opaque(leaf.param), _Opaque(leaf.aux)))
        elif any(map(_is_box, jax.tree.leaves(leaf, is_leaf=_is_box))):
            raise too_deep(path)
        else:
            pairs.append((_Opaque(leaf), _Opaque(default)))
            without_aux.append(path)
    if without_aux and default is _Default.NONE_GIVEN:
        raise ValueError(
            f"No aux on {listing(without_aux)}. If the tree is already split, use it as it is. "
            "Otherwise create these parameters under `hka.attach` or `hka.wrap`, or pass "
            "`default=`."
        )
    # Transposing a list, and not the dicts themselves, keeps Haiku's order of keys.
    outer, inner = jax.tree.structure([0] * len(pairs)), jax.tree.structure((0, 0))
    params, aux = jax.tree_util.tree_transpose(outer, inner, pairs) if pairs else ([], [])
    return _arrange_like(tree, params), _arrange_like(tree, aux)


def _is_box(value: object) -> bool:
    return isinstance(value, ParamAndAux)


def _arrange_like(tree: Tree, values: list[_Opaque]) -> DictTree:
    remaining = iter(values)
    return {
        module: {name: next(remaining).value for name in bundle} for module, bundle in tree.items()
    }


def merge(params: Tree, aux: Tree) -> DictTree:
    """The inverse of `split`: a tree of `ParamAndAux`.

    >>> hka.merge({"layer": {"w": 1.0}}, {"layer": {"w": "head"}})
    {'layer': {'w': ParamAndAux(param=1.0, aux='head')}}
    """
    check_params_match_aux(params, aux)
    return map_paths(lambda path, param, value: box(param, value, path), params, aux)
