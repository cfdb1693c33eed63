"""Trees of exactly two levels, `{module: {name: value}}`. A path is `"module/name"`."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from haiku_aux._errors import listing
from haiku_aux._tree.box import ParamAndAux

Value = TypeVar("Value")
Result = TypeVar("Result")

TreeOf = Mapping[str, Mapping[str, Value]]
DictTreeOf = dict[str, dict[str, Value]]
Tree = TreeOf[Any]  # What we accept.
DictTree = DictTreeOf[Any]  # What we return.
Key = tuple[str, str]  # A module and a name. Unlike a path, it is never ambiguous.

_MAPPINGS = (dict, Mapping)  # Asking about `dict` first is several times as fast.

ONE_TREE_ADVICE = (
    "Pass the tree of one model. To give several networks one tree, create them in one "
    "`hk.multi_transform`."
)


def check_two_levels(tree: object, argument: str) -> None:
    """Raises unless `tree` has the two levels of Haiku's params."""
    expected = f"`{argument}` must be {{module: {{name: value}}}}"
    if isinstance(tree, Mapping):
        shallow = [repr(key) for key, value in tree.items() if not isinstance(value, _MAPPINGS)]
        if shallow:
            raise TypeError(
                f"{expected}, but there is no mapping under {listing(shallow)}. {ONE_TREE_ADVICE}"
            )
        return
    advice = ""
    if type(tree) is tuple and len(tree) == 2:
        advice = (
            " If it is (params, state), take it apart first: `boxed, state = model.init(...)`, "
            "then `params, aux = hka.split(boxed)`."
        )
    elif type(tree).__name__ == "Packed":
        advice = " Call `hka.unpack` on it first."
    raise TypeError(f"{expected}, not a {type(tree).__name__}.{advice}")


def too_deep(path: str) -> TypeError:
    """The error for a tree that has a third level, such as `{"actor": aux, "critic": aux}`."""
    return TypeError(
        f"The tree has more than the two levels {{module: {{name: value}}}}: {path!r} holds "
        f"further parameters. {ONE_TREE_ADVICE}"
    )


def items(tree: TreeOf[Value], argument: str = "aux") -> Iterator[tuple[str, Value]]:
    """Each path with its value."""
    check_two_levels(tree, argument)
    return (
        (f"{module}/{name}", value)
        for module, bundle in tree.items()
        for name, value in bundle.items()
    )


def by_key(tree: TreeOf[Value]) -> dict[Key, Value]:
    """The tree as one flat dict."""
    return {
        (module, name): value for module, bundle in tree.items() for name, value in bundle.items()
    }


def from_keys(values: Mapping[Key, Value]) -> DictTreeOf[Value]:
    """The inverse of `by_key`."""
    tree: DictTreeOf[Value] = {}
    for (module, name), value in values.items():
        tree.setdefault(module, {})[name] = value
    return tree


def map_paths(function: Callable[..., Result], tree: Tree, *rest: Tree) -> DictTreeOf[Result]:
    """`function(path, value, *values of rest)` at each parameter, in the order of `tree`."""
    check_two_levels(tree, "aux")
    return {
        module: {
            name: function(f"{module}/{name}", value, *[other[module][name] for other in rest])
            for name, value in bundle.items()
        }
        for module, bundle in tree.items()
    }


def seed_for(path: str) -> int:
    """A number to fold into a PRNG key. Unlike `hash`, it is the same in every process."""
    return zlib.crc32(path.encode(errors="replace"))


def check_same_paths(**trees: Tree) -> None:
    """Raises unless two trees, named by their keywords, have the same parameters."""
    for argument, tree in trees.items():
        check_two_levels(tree, argument)
    first, second = trees
    faults = []
    for argument, other in (first, second), (second, first):
        extra = [
            f"{module}/{name}"
            for module, bundle in trees[argument].items()
            for name in bundle
            if name not in trees[other].get(module, ())
        ]
        if extra:
            faults.append(f"Only in {argument}: {listing(extra)}.")
    if faults:
        raise ValueError(
            f"`{first}` and `{second}` have different parameters. {' '.join(faults)} "
            "Take both from the same model."
        )


def check_params_match_aux(params: Tree, aux: Tree) -> None:
    """Raises unless `params` holds one unboxed parameter for each value of `aux`."""
    check_same_paths(params=params, aux=aux)
    still_boxed = []
    for module, bundle in params.items():
        for name, param in bundle.items():
            if isinstance(param, ParamAndAux):
                still_boxed.append(f"{module}/{name}")
            elif isinstance(param, Mapping):
                # A creator may store a dict as one parameter, but then the aux does not mirror it.
                value = aux[module][name]
                if isinstance(value, Mapping) and value.keys() == param.keys():
                    raise too_deep(f"{module}/{name}")
    if still_boxed:
        raise TypeError(
            f"`params` still holds ParamAndAux leaves: {listing(still_boxed)}. "
            "Split them first: `params, aux = hka.split(model.init(...))`."
        )
