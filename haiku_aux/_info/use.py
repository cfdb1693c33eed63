"""Roles for hand-written modules, read from how `apply` uses each parameter."""

from typing import Any

import jax

from haiku_aux._core import calls
from haiku_aux._core.static import is_array
from haiku_aux._core.tree import NewTree, Tree, map_paths
from haiku_aux._core.wrap import check_model, has_state
from haiku_aux._info.describe import abstract_init
from haiku_aux._info.graph import graph
from haiku_aux._info.readings import Reading, Views, read
from haiku_aux._info.record import Info, evolve, infos
from haiku_aux._info.views import follow


def infer_from_use(aux: Tree, model: Any, /, *args: Any, **kwargs: Any) -> NewTree:
    """A new aux tree, with unknown roles and fan axes filled in from how `apply` uses them.

    It takes the arguments of `apply`, less params, state and rng, and traces it without allocating
    a parameter. It never overrides a rule or a tag. A parameter stays unknown if it meets an
    operation that is not understood, or if its uses disagree.

    >>> model = hk.transform(lambda x: x @ hk.get_parameter("k", [2, 3], init=jnp.ones).T)
    >>> hka.infer_from_use(hka.describe(model, jnp.ones(3)), model, jnp.ones(3))["~"]["k"]
    Info('~/k', role='weight', shape=(2, 3), fan_in_axes=(1,), fan_out_axes=(0,))
    """
    check_model(model)
    infos(aux, "infer_from_use")
    params = map_paths(lambda _, info: jax.ShapeDtypeStruct(info.shape, info.dtype), aux)
    state = abstract_init(model, args, kwargs)[1] if has_state(model) else {}
    arrays, combine = calls.partition(args, kwargs, is_array)

    def apply(params: Any, state: Any, arrays: Any) -> list[Any]:
        result = calls.output_and_state(model, params, state, jax.random.key(0), *combine(arrays))
        return [leaf for leaf in jax.tree.leaves(result) if is_array(leaf)]

    records, treedef = jax.tree.flatten(map_paths(lambda _, info: info, aux))
    with calls.tracing("`hka.retag`"):
        values = graph(jax.make_jaxpr(apply)(params, state, arrays), len(records))
    views: Views = {}
    uses = [list(follow(v, len(info.stack_shape), views)) for v, info in zip(values, records)]
    filled = jax.tree.unflatten(
        treedef,
        [
            _fill(info, [read(*use, views) for use in each]) if _is_open(info) else info
            for info, each in zip(records, uses)
        ],
    )
    return map_paths(lambda _, old, new: new, aux, filled)


def _is_open(info: Info) -> bool:
    if info.role == "unknown":
        return info.source is None
    return info.role in ("weight", "embedding") and not (info.fan_in_axes and info.fan_out_axes)


def _fill(info: Info, uses: list[Reading | None]) -> Info:
    readings = [reading for reading in uses if reading]
    if len(readings) < len(uses) or not any(reading.sure for reading in readings):
        return info
    stack = set(range(len(info.stack_shape)))
    answers = {(r.role, r.fan_in, r.fan_out - stack) for r in readings}
    # A table may also serve as the readout.
    answers -= {("weight", out, rows) for role, rows, out in answers if role == "embedding"}
    if len(answers) > 1:
        return info
    role, *sets = answers.pop()
    fan_in, fan_out = (tuple(sorted(axes)) for axes in sets)
    if stack.intersection(fan_in) or bool(fan_in) != bool(fan_out):
        return info
    said = (info.role != "unknown" and info.role, info.fan_in_axes, info.fan_out_axes)
    if any(old and old != new for old, new in zip(said, (role, fan_in, fan_out))):
        return info
    return evolve(
        info, role=role, fan_in_axes=fan_in, fan_out_axes=fan_out, source=info.source or "use"
    )
