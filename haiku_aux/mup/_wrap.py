"""`mup.wrap`."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

from haiku_aux._core import wrap as core
from haiku_aux._core.box import box, unbox
from haiku_aux._core.ledger import Entry, Key
from haiku_aux._core.tree import NewTree, Tree, check_same_paths, items, map_paths
from haiku_aux._info.infer import infer
from haiku_aux._info.record import Info, Tags, evolve, infos
from haiku_aux._info.select import Predicate, select
from haiku_aux._info.wrap import complete
from haiku_aux.mup._growth import check, growth
from haiku_aux.mup._initial import initial_factor
from haiku_aux.mup._markers import scaling


def wrap(model: core.Model, base: Tree, readout: Predicate | None = None) -> core.Model:
    """The model under muP, so that a learning rate tuned at the base width suits this one.

    `init` returns boxes, as under `hka.wrap`, with rescaled values. Each `Info` gets the tags
    `mup_in` and `mup_out`: how much its input and output grew. `apply` scales the readout and
    attention, so always use this model's. At the base width both are the plain model's.

    Args:
        model: a transformed model, wrapped or not.
        base: the aux of the same model at the base width. Roles are taken from it.
        readout: selects the output layer. Leave it out if `mup.readout` marks a tied one.

    >>> mlp = lambda width: hk.transform(lambda x: hk.nets.MLP([width, width, 2])(x))
    >>> base = hka.describe(mlp(8), jnp.ones(3))
    >>> model = hka.mup.wrap(mlp(32), base, readout=hka.where(path="*linear_2/*"))
    >>> hka.describe(model, jnp.ones(3))["mlp/~/linear_2"]["w"].tags
    {'mup_in': 4.0, 'mup_out': 1.0}
    """
    core.check_model(model)
    records = infos(base, "`base` of mup.wrap")
    readouts = set() if readout is None else {p for p, yes in items(select(base, readout)) if yes}
    marks = tuple(dict.fromkeys(mark for info in records for mark in info.marks))

    def finish(boxed: NewTree, entries: dict[Key, Entry]) -> NewTree:
        check_same_paths(base=base, model=boxed)
        wide = map_paths(lambda _, leaf: leaf.aux, complete(boxed, entries))
        if any("mup_in" in info.tags for info in infos(wide, "mup.wrap")):
            raise ValueError("This model is already under muP. Pass the plain model to `mup.wrap`.")
        check([(base[m][n], wide[m][n]) for m, n in entries], readouts)
        measured: dict[Hashable, float] = {}
        for (m, n), entry in entries.items():
            param = boxed[m][n].param
            if (factor := initial_factor(base[m][n], wide[m][n], entry.init, measured)) != 1:
                param = param * factor
            boxed[m][n] = box(param, _recorded(base[m][n], wide[m][n]), f"{m}/{n}")
        return boxed

    def scaled(apply: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(apply)
        def wrapper(params: Tree, *args: Any, **kwargs: Any) -> Any:
            with scaling(marks):
                return apply(_narrowed(params, base), *args, **kwargs)

        return wrapper

    wrapped = core.wrap(model, infer, finish)
    return type(model)(wrapped.init, jax.tree.map(scaled, wrapped.apply))


def _recorded(base: Info, wide: Info) -> Info:
    grown = growth(base, wide.shape)
    tags = Tags({**wide.tags, "mup_in": grown.fan_in, "mup_out": grown.fan_out})
    known = {key: getattr(base, key) for key in ("role", "source", "fan_in_axes", "fan_out_axes")}
    return evolve(wide, tags=tags, **known if base.role != "unknown" else {})


def _narrowed(params: Tree, base: Tree) -> NewTree:
    """Dividing a readout's weights is dividing its input, and needs no hook inside any stack."""
    result = {module: dict(bundle) for module, bundle in params.items()}
    for module, bundle in result.items():
        for name, leaf in bundle.items():
            info = base.get(module, {}).get(name)
            if (
                info
                and info.role == "weight"
                and (grown := growth(info, unbox(leaf).shape)).narrowing
            ):
                bundle[name] = jax.tree.map(lambda x, m=grown.fan_in: x / m, leaf)
    return result
