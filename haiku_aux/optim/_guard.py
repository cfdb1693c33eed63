"""What all our transformations share: they accept only the tree that their aux describes."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import optax
from optax import GradientTransformationExtraArgs as Transformation

from haiku_aux._info.compatible import assert_compatible
from haiku_aux._tree.paths import Tree
from haiku_aux.optim._optax_internals import is_params_placeholder


def is_absent(value: object) -> bool:
    """Whether an enclosing `freeze`, `optax.masked` or `optax.partition` took this out."""
    return value is None or isinstance(value, optax.MaskedNode)


def map_present(function: Callable[..., object], tree: Tree, *rest: Tree) -> Any:
    """`function(value, *values of rest)` at each parameter that `tree` still has."""
    if is_params_placeholder(tree):
        return tree

    def map_bundle(module: str, bundle: Mapping[str, object]) -> dict[str, object]:
        return {
            name: value if is_absent(value) else function(value, *[r[module][name] for r in rest])
            for name, value in bundle.items()
        }

    return {
        module: bundle if is_absent(bundle) else map_bundle(module, bundle)
        for module, bundle in tree.items()
    }


def refuse_params_placeholder(tree: object) -> None:
    """For a transformation whose state holds no trees like the params."""
    if is_params_placeholder(tree):
        raise TypeError(
            "`optax.tree_map_params` cannot see into `per_parameter` or a divided optimizer, which "
            "keep a state for each parameter. To shard that, use "
            "`hka.distributed.optimizer_shardings`."
        )


def guarded(aux: Tree, tx: Transformation) -> Transformation:
    """`tx`, rejecting any tree but that of `aux`. It is given plain dicts, whatever comes in."""

    def checked(tree: Any) -> Any:
        if is_params_placeholder(tree):
            return tree
        whole = tree
        if isinstance(tree, Mapping):
            whole = {
                module: dict.fromkeys(aux.get(module, ())) if is_absent(bundle) else bundle
                for module, bundle in tree.items()
            }
        assert_compatible(whole, aux, dtypes=False)
        return map_present(lambda value: value, tree)

    def init(params: optax.Params) -> optax.OptState:
        return tx.init(checked(params))

    def update(
        updates: Tree, state: optax.OptState, params: Tree | None = None, **extra: object
    ) -> tuple[Tree, optax.OptState]:
        params = None if params is None else checked(params)
        new, state = tx.update(checked(updates), state, params, **extra)
        bundles = {
            module: _same_kind_of_mapping(updates[module], new[module]) for module in updates
        }
        return _same_kind_of_mapping(updates, bundles), state

    return Transformation(init, update)


def _same_kind_of_mapping(model: Any, contents: Any) -> Any:
    """JAX tells a dict from, say, Haiku's immutable one, so updates must be of the params' kind."""
    if type(model) is dict or is_absent(model):
        return contents
    if isinstance(model, MutableMapping):
        result = copy.copy(model)
        result.update(contents)
        return result
    return type(model)(contents)


def as_transformation(tx: object, what: str) -> Transformation:
    """`tx` as a transformation that takes extra arguments."""
    if isinstance(tx, optax.MultiSteps):
        return Transformation(tx.init, tx.update)
    if not isinstance(tx, optax.GradientTransformation):
        raise TypeError(
            f"{what} must be an Optax transformation such as `optax.adam(1e-3)`, not {tx!r}. "
            "To leave a parameter as it is, use `optax.set_to_zero()`."
        )
    return optax.with_extra_args_support(tx)
