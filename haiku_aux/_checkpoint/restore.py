"""`restore`: fills a model's parameters from anyone's weights."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from tabulate import tabulate

from haiku_aux._checkpoint.plan import Planner, Transfer
from haiku_aux._checkpoint.reading import read_parameters
from haiku_aux._checkpoint.rules import Rename, parse_rules
from haiku_aux._checkpoint.safetensors_file import PathLike
from haiku_aux._checkpoint.sources import Source, open_source
from haiku_aux._checkpoint.state import carried_state, state_infos
from haiku_aux._errors import listing
from haiku_aux._fast.lazily import run_lazily
from haiku_aux._info.compatible import assert_compatible
from haiku_aux._info.lookup import require_infos
from haiku_aux._info.record import Info
from haiku_aux._select.masks import selected_paths
from haiku_aux._select.selectors import Selector
from haiku_aux._tree.box import unbox
from haiku_aux._tree.paths import (
    DictTree,
    Tree,
    TreeOf,
    by_key,
    check_same_paths,
    from_keys,
    items,
    map_paths,
)

Shardings = jax.sharding.Sharding | TreeOf[jax.sharding.Sharding] | None


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Restored:
    """What `restore` returns. Print it to see where each parameter came from."""

    params: DictTree
    state: DictTree
    _rows: list[tuple[str, str, str]]
    _left_over: list[str]

    def __repr__(self) -> str:
        table = tabulate(self._rows, ["path", "from", "changes"], disable_numparse=True)
        return f"{table}\n\nUnused: {listing(self._left_over)}" if self._left_over else table


def restore(
    source: PathLike | Mapping[str, Any],
    aux: Tree,
    *,
    rename: Rename | None = None,
    layout: str | None = None,
    unused: str | Sequence[str] = (),
    fresh: Selector | None = None,
    init: Callable[[], Any] | None = None,
    shardings: Shardings = None,
) -> Restored:
    """The parameters that `aux` describes, filled from published or saved weights.

    Every parameter must be loaded exactly once or be selected by `fresh`, and every tensor must be
    used or match `unused`. Otherwise one error lists all that is wrong, before any weight is read.

    Args:
        source: a safetensors file, an index of shards, a folder that holds either, an `.npz`
            file, Haiku params, or a mapping of names to arrays.
        aux: the aux of the model to fill, with an `Info` for each parameter.
        rename: rules from a tensor's name to a path. The first that matches decides, and a name
            that none matches stands for itself. A placeholder such as `{i}` is copied if it is on
            both sides. On the left alone it indexes the target's stack, and on the right alone the
            tensor's first axis. A tuple of paths splits the tensor along its fan-out, and
            `{"to": path, "layout": ...}` gives one rule its own layout.
        layout: "torch" if the weights lie as PyTorch's layers hold them, or "haiku" if they lie
            as this model does. Only Haiku params and files of `hka.save` need none.
        unused: globs of the names that may be left over.
        fresh: selects the parameters that come from `init`.
        init: a function of no arguments that calls the model's `init`. Only what is fresh is
            computed. If it returns state, that is restored as strictly as the parameters.
        shardings: one sharding, or one for each parameter.

    Returns:
        An object with `params` and `state`, which prints as a table.

    >>> aux = hka.describe(hk.transform(lambda x: hk.Linear(2, False)(x)), jnp.ones(3))
    >>> weights = {"fc.weight": jnp.ones((2, 3))}
    >>> print(hka.restore(weights, aux, rename={"fc.weight": "linear/w"}, layout="torch"))
    path      from       changes
    --------  ---------  ----------
    linear/w  fc.weight  transposed
    """
    infos = require_infos(aux, "restore")
    if not isinstance(shardings, Mapping):
        shardings = map_paths(lambda _, __: shardings, aux)  # type: ignore[arg-type,return-value]
    check_same_paths(aux=aux, shardings=shardings)
    placements = dict(items(shardings))
    if fresh is not None and init is None:
        raise ValueError("`fresh` needs `init`, such as `init=lambda: model.init(rng, x)`.")
    state_targets = _checked_state_of(init, aux, infos) if init else {}
    targets = dict(items(infos)) | dict(items(state_targets))
    fresh_paths = selected_paths(from_keys(by_key(aux) | by_key(state_targets)), fresh)
    globs = [unused] if isinstance(unused, str) else list(unused)

    with open_source(source) as opened:
        layout = layout or ("haiku" if opened.is_haikus else None)
        if layout is None:
            raise ValueError(
                "Say how the weights lie, since a square matrix would fit either way: "
                "`layout='torch'` for [out, in], or `layout='haiku'` for [in, out]."
            )
        rules = parse_rules(rename, layout)
        if not state_targets:
            state_targets = carried_state(opened, rules, set(targets), globs)
            targets |= dict(items(state_targets))
        planner = Planner(opened, targets, fresh_paths, rules, layout, globs)
        transfers = planner.plan()

        values = {}
        for path, array in read_parameters(opened, transfers, targets, fresh_paths):
            placed = jax.device_put(array, placements.get(path), may_alias=True)
            values[path] = jax.block_until_ready(placed)
            del array  # Or it would stay in memory while the next one is read.
        rows = _rows(opened, transfers, targets, fresh_paths)

    if init and fresh_paths:
        for path, value in _fresh_values(init, fresh_paths).items():
            values[path] = jax.device_put(value.astype(targets[path].dtype), placements.get(path))
    params, state = (map_paths(lambda path, _: values[path], t) for t in (infos, state_targets))
    return Restored(params, state, rows, planner.left_over)


def _unboxed_params_and_state(init_result: Any) -> tuple[DictTree, DictTree]:
    boxed, state = init_result if isinstance(init_result, tuple) else (init_result, {})
    return map_paths(lambda _, leaf: unbox(leaf), boxed), state


def _checked_state_of(init: Callable[[], Any], aux: Tree, infos: TreeOf[Info]) -> DictTree:
    params, state = jax.eval_shape(lambda: _unboxed_params_and_state(init()))
    assert_compatible(params, aux, dtypes=False)
    return state_infos(state, infos)


def _fresh_values(init: Callable[[], Any], paths: set[str]) -> dict[str, Any]:
    def just_the_fresh() -> dict[str, Any]:
        trees = _unboxed_params_and_state(init())
        return {path: value for tree in trees for path, value in items(tree) if path in paths}

    return run_lazily(just_the_fresh, returns_every_parameter=False)


def _rows(
    source: Source, transfers: list[Transfer], targets: dict[str, Info], fresh: set[str]
) -> list[tuple[str, str, str]]:
    """For each parameter, where it came from and what was done to it."""
    pieces = collections.defaultdict(list)
    for transfer in transfers:
        for piece in transfer.pieces:
            pieces[piece.path].append((piece, transfer))

    def row(path: str) -> tuple[str, str, str]:
        if path in fresh:
            return path, "init", "fresh"
        in_order = sorted(pieces[path], key=lambda pair: pair[0].layer)
        (piece, transfer), (_, last) = in_order[0], in_order[-1]
        origin = transfer.name + "".join(f"[{index}]" for index in transfer.layer)
        changes = piece.arrangement.changes()
        if len(transfer.pieces) > 1:
            changes.insert(0, f"part {transfer.pieces.index(piece) + 1} of {len(transfer.pieces)}")
        if piece.layer:
            origin += f" to {last.name}" if last.name != transfer.name else ""
            changes.append(f"{len(in_order)} stacked")
        if piece.factor != 1:
            changes.append(f"times {piece.factor:.4g}")
        if source.tensors[transfer.name].dtype != targets[path].dtype:
            changes.append(f"cast from {source.tensors[transfer.name].dtype}")
        return path, origin, ", ".join(changes)

    return [row(path) for path in targets]
