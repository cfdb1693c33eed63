"""Makes the entries of a model's state targets of `restore`, just like its parameters."""

import jax
import numpy as np

from haiku_aux._checkpoint.plan import first_rule_for, matches_glob, routes_of
from haiku_aux._checkpoint.rules import Rule
from haiku_aux._checkpoint.sources import Source
from haiku_aux._info.record import BLANK_INFO, Info, ModuleInfo, replace
from haiku_aux._tree.paths import DictTreeOf, Key, Tree, TreeOf, by_key, from_keys


def _enclosing_modules(module: str) -> list[str]:
    """The module, then each that its name lies under. BatchNorm's state is in `name/~/mean_ema`."""
    parts = module.split("/")
    return ["/".join(parts[:count]) for count in range(len(parts), 0, -1)]


def _record(key: Key, shape: tuple[int, ...], dtype: object, owner: Info | None) -> Info:
    parents = (*owner.parents, owner.module) if owner and owner.module else ()
    return replace(
        BLANK_INFO,
        path="/".join(key),
        module=ModuleInfo(key[0], ()),
        parents=parents,
        role="other",
        shape=shape,
        dtype=dtype,
        axes=(None,) * len(shape),
    )


def _not_an_array(path: str) -> TypeError:
    return TypeError(
        f"The state {path!r} is not one array, so `restore` cannot fill it. Leave it out of what "
        "`init` returns or name it in `unused`, and read it with `hka.load_state`."
    )


def state_infos(state: Tree, infos: TreeOf[Info]) -> DictTreeOf[Info]:
    """Records for the state that `init` gives. Selectors see each within its module's callers."""
    records = {}
    for key, value in by_key(state).items():
        if not isinstance(value, jax.ShapeDtypeStruct):
            raise _not_an_array("/".join(key))
        bundles = (infos.get(module, {}) for module in _enclosing_modules(key[0]))
        owner = next((info for bundle in bundles for info in bundle.values()), None)
        records[key] = _record(key, value.shape, value.dtype, owner)
    return from_keys(records)


def carried_state(
    source: Source, rules: list[Rule], param_paths: set[str], unused: list[str]
) -> DictTreeOf[Info]:
    """Records for the source's own state, where no `init` tells what the model's state is."""
    source_modules = {name.rpartition("/")[0] for name in source.tensors.keys() - source.state_keys}
    model_modules = {path.rpartition("/")[0] for path in param_paths}
    records = {}
    for name, key in source.state_keys.items():
        if any(matches_glob(name, glob) for glob in unused):
            continue
        tensor = source.tensors[name]
        if not isinstance(tensor.dtype, np.dtype):
            raise _not_an_array(name)
        rule = first_rule_for(name, rules)
        is_restacked = rule and (rule.stack_indices or rule.source_indices or rule.targets[1:])
        if rule and not is_restacked:
            module, _, own_name = next(routes_of(name, tensor, rule, {})).paths[0].rpartition("/")
            key = module, own_name
        had_owner = any(
            module in source_modules for module in _enclosing_modules(name.rpartition("/")[0])
        )
        has_owner = any(module in model_modules for module in _enclosing_modules(key[0]))
        if is_restacked or (had_owner and not has_owner):
            raise ValueError(
                f"It is not clear where the state {name!r} belongs in this model. Add a rule for "
                "it, name it in `unused`, or pass `init`, which shows what state the model has."
            )
        records[key] = _record(key, tensor.shape, tensor.dtype, owner=None)
    return from_keys(records)
