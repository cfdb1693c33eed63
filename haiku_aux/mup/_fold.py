"""`fold`: moves muP's forward scaling into the parameters, so that the plain model can run them."""

import collections

import chex

from haiku_aux._dataflow.flow import Flow, Param
from haiku_aux._dataflow.graph import REARRANGING, Node, Value
from haiku_aux._dataflow.views import Form
from haiku_aux._info.compatible import assert_compatible
from haiku_aux._info.marks import convert_between_models, mark_data, with_mark
from haiku_aux._info.record import Info
from haiku_aux._tree.paths import DictTree, Key, Tree, map_paths
from haiku_aux.mup._growth import is_under_mup, recorded_growth, require_mup_infos
from haiku_aux.mup._markers import Scaling, markers_of, scaling_named

# On every parameter once `apply` has been read. Its data is the factor that takes the markers'
# place, and the reason why there is none, if so.
_PLAN = "mup_fold"


def fold(params: Tree, aux: Tree) -> DictTree:
    """Parameters that give, in the plain model, the output that these give under muP.

    Use it for serving and for export. The result is no longer under muP, so go on training from
    the original parameters.

    Raises:
        ValueError: if a marker scales something that no parameters are proportional to.

    >>> mlp = lambda width: hk.transform(lambda x: hk.nets.MLP([width, 2])(x))
    >>> x = jnp.ones(3)
    >>> model = hka.mup.wrap(mlp(32), hka.describe(mlp(8), x), hka.where(path="*linear_1/*"))
    >>> params, aux = hka.split(model.init(jax.random.key(0), x))
    >>> plain = mlp(32).apply(hka.mup.fold(params, aux), None, x)
    >>> bool(jnp.allclose(plain, model.apply(params, None, x)))
    True
    """
    assert_compatible(params, aux, dtypes=False)
    infos = require_mup_infos(aux)

    def folded(path: str, param: chex.Array, info: Info) -> chex.Array:
        try:
            factor = _fold_factor(info)
        except ValueError as error:
            raise ValueError(
                f"No parameters of the plain model give the same output: {error}. Serve with the "
                "`apply` of the model that `hka.mup.wrap` returns."
            ) from None
        return param if factor == 1 else (param * factor).astype(param.dtype)

    return map_paths(folded, params, infos)


def _fold_factor(info: Info) -> float:
    """What a parameter must be multiplied by to serve in the plain model."""
    if not is_under_mup(info):
        return 1.0
    growth = recorded_growth(info)
    plan = mark_data(info, _PLAN)
    if plan is None and markers_of([info]) and growth != (1, 1):
        raise ValueError(
            "this aux does not say how attention and tied readouts were scaled. Take it from "
            "`hka.describe` of the model under muP, with a single `apply`"
        )
    factor, reason = plan or (1.0, "")
    if reason:
        raise ValueError(reason)
    return factor / growth.fan_in if info.role == "weight" and growth.is_narrowing else factor


@convert_between_models
def _conversion_factor(source: Info | None, target: Info | None) -> float:
    if source is None or target is None:
        known = source or target
        if known and _fold_factor(known) != 1:
            raise ValueError(
                "it is under muP, and bare arrays do not say whether they are. To export, pass "
                "`hka.mup.fold(params, aux)` with the plain model's aux. To restore, pass a file "
                "of `hka.save` or `hka.merge(params, aux)`"
            )
        return 1.0
    if is_under_mup(source) and is_under_mup(target):
        plans = {mark_data(info, _PLAN) for info in (source, target)} - {None}
        if recorded_growth(source) == recorded_growth(target) and len(plans) < 2:
            return 1.0
    return _fold_factor(source) / _fold_factor(target)


def with_fold_plan(infos: dict[Key, Info], flow: Flow) -> dict[Key, Info]:
    """The records, with the factors that could take the markers' place in this trace."""
    factors: dict[Param, dict[Node, float]] = collections.defaultdict(dict)  # For each use.
    reason = ""
    for node, scaling in _active_markers(flow):
        sources = _proportional_uses(node.inputs[0], node, flow)
        if sources is None:
            reason = _cannot_fold(scaling)
        for param, use in sources or ():
            factors[param][use] = factors[param].get(use, 1.0) * scaling.factor
    for param, by_use in factors.items():
        wanted = {by_use.get(use.node, 1.0) for use in param.uses if use.is_final}
        if len(wanted) > 1:
            reason = f"{param.info.path!r} would have to be scaled for one use but not for another"

    def plan(key: Key) -> float:
        return next(iter(factors[flow.params[key]].values()), 1.0)

    return {key: with_mark(info, _PLAN, plan(key), reason) for key, info in infos.items()}


def _cannot_fold(scaling: Scaling) -> str:
    return (
        f"muP scales the {scaling.kind} in {scaling.scope!r}, and that is not the result of a "
        "layer or a norm which serves nothing else"
    )


def _active_markers(flow: Flow) -> list[tuple[Node, Scaling]]:
    nodes = sorted({value.source for value in flow.learned if value.source}, key=lambda n: n.order)
    named = [(node, scaling_named(node.detail)) for node in nodes]
    return [(node, scaling) for node, scaling in named if scaling and scaling.factor != 1]


def _proportional_uses(value: Value, reader: Node, flow: Flow) -> list[tuple[Param, Node]] | None:
    """Uses of parameters such that scaling them all scales `value`, and changes nothing else."""
    views = flow.views.get(value, {})  # A transparent stack joins several parameters.
    is_plain = all(view.form is Form.PLAIN for view in views.values())
    if views and is_plain and all(any(use.node is reader for use in p.uses) for p in views):
        return [(param, reader) for param in views]
    node = value.source
    if node is None or len(value.uses) > 1 or len(node.outputs) > 1:
        return None
    if node.op in REARRANGING or node.op == "div":
        return _proportional_uses(node.inputs[0], node, flow)
    if node.op in ("add", "sub"):
        left, right = (_proportional_uses(term, node, flow) for term in node.inputs)
        return left and right and left + right
    if node.op in ("mul", "contract") and len(set(node.inputs)) == len(node.inputs):
        parameters_first = sorted(node.inputs, key=lambda factor: factor.is_data)
        found = (_proportional_uses(factor, node, flow) for factor in parameters_first)
        return next(filter(None, found), None)
    return None
