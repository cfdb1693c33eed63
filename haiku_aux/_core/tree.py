"""Trees of exactly two levels, `{module: {name: value}}`, and `split` and `merge` on them."""

import enum
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from haiku_aux._core import collector
from haiku_aux._core.box import ParamAndAux, box
from haiku_aux._core.errors import listing

Tree = Mapping[str, Mapping[str, Any]]
NewTree = dict[str, dict[str, Any]]


class _Default(enum.Enum):
    NONE_GIVEN = enum.auto()


class _Opaque:
    """Hides a value's structure: `tree_transpose` checks leaf counts only, and would mix it up."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


def check_tree(tree: Any, what: str) -> None:
    """Raises unless `tree` has the two levels of Haiku's params."""
    if isinstance(tree, Mapping):
        if odd := [repr(key) for key, value in tree.items() if not isinstance(value, Mapping)]:
            raise TypeError(
                f"`{what}` must be {{module: {{name: value}}}}, but there is no mapping under "
                f"{listing(odd)}. Pass the whole tree of one model."
            )
        return
    advice = ""
    if isinstance(tree, tuple) and len(tree) == 2:
        advice = (
            " If it is (params, state), take it apart first: `boxed, state = model.init(...)`, "
            "then `params, aux = hka.split(boxed)`."
        )
    elif type(tree).__name__ == "Packed":
        advice = " Call `hka.unpack` on it first."
    raise TypeError(
        f"`{what}` must be {{module: {{name: value}}}}, not a {type(tree).__name__}.{advice}"
    )


def items(tree: Tree, what: str = "aux") -> Iterator[tuple[str, Any]]:
    """Each path with its value."""
    check_tree(tree, what)
    return ((f"{m}/{n}", value) for m, bundle in tree.items() for n, value in bundle.items())


def map_paths(fn: Callable[..., Any], tree: Tree, *rest: Tree) -> NewTree:
    """`fn(path, value, *values of rest)` at each parameter, in the order of `tree`."""
    check_tree(tree, "aux")
    return {
        m: {n: fn(f"{m}/{n}", value, *[r[m][n] for r in rest]) for n, value in bundle.items()}
        for m, bundle in tree.items()
    }


def check_same_paths(**trees: Tree) -> None:
    """Raises unless two trees, named by their keywords, have the same parameters."""
    for what, tree in trees.items():
        check_tree(tree, what)
    first, second = trees.items()
    faults = []
    for (what, tree), (_, other) in ((first, second), (second, first)):
        if extra := [f"{m}/{n}" for m in tree for n in tree[m] if n not in other.get(m, ())]:
            faults.append(f"Only in {what}: {listing(extra)}.")
    if faults:
        raise ValueError(
            f"`{first[0]}` and `{second[0]}` have different parameters. {' '.join(faults)} "
            "Take both from the same model."
        )


def check_unboxed(params: Tree) -> None:
    """Raises if `split` was forgotten."""
    if boxed := [path for path, p in items(params, "params") if isinstance(p, ParamAndAux)]:
        raise TypeError(
            f"`params` still holds ParamAndAux leaves: {listing(boxed)}. "
            "Split them first: `params, aux = hka.split(model.init(...))`."
        )


@collector.paused()
def split(tree: Tree, default: Any = _Default.NONE_GIVEN) -> tuple[NewTree, NewTree]:
    """Parts the result of an annotated `init` into `(params, aux)`.

    Each aux comes back whole, whatever it is. A parameter with no aux is an error, unless
    `default` gives one for it.

    >>> hka.split({"layer": {"w": hka.ParamAndAux(1.0, ("in", "out")), "b": 0.0}}, default=None)
    ({'layer': {'w': 1.0, 'b': 0.0}}, {'layer': {'w': ('in', 'out'), 'b': None}})
    """
    leaves = list(items(tree, "tree"))
    bare = [path for path, leaf in leaves if not isinstance(leaf, ParamAndAux)]
    if bare and default is _Default.NONE_GIVEN:
        raise ValueError(
            f"No aux on {listing(bare)}. If the tree is already split, use it as it is. Otherwise "
            "create these parameters under `hka.attach` or `hka.wrap`, or pass `default=`."
        )
    pairs = [
        (_Opaque(leaf.param), _Opaque(leaf.aux))
        if isinstance(leaf, ParamAndAux)
        else (_Opaque(leaf), _Opaque(default))
        for _, leaf in leaves
    ]
    # Transposing a list, not the dicts, keeps Haiku's order of keys.
    outer, inner = jax.tree.structure([0] * len(pairs)), jax.tree.structure((0, 0))
    params, aux = jax.tree_util.tree_transpose(outer, inner, pairs) if pairs else ([], [])

    def regrow(half: Iterator[_Opaque]) -> NewTree:
        return {m: {n: next(half).value for n in bundle} for m, bundle in tree.items()}

    return regrow(iter(params)), regrow(iter(aux))


@collector.paused()
def merge(params: Tree, aux: Tree) -> NewTree:
    """The inverse of `split`: a tree of `ParamAndAux`.

    >>> hka.merge({"layer": {"w": 1.0}}, {"layer": {"w": "head"}})
    {'layer': {'w': ParamAndAux(param=1.0, aux='head')}}
    """
    check_same_paths(params=params, aux=aux)
    check_unboxed(params)
    return map_paths(lambda path, param, value: box(param, value, path), params, aux)
