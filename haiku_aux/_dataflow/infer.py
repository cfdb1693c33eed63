"""`infer_from_use`: weighs the readings of all the uses of each parameter."""

import collections
from collections.abc import Hashable

from haiku_aux._capture import models
from haiku_aux._capture.models import AnyModel, Arguments
from haiku_aux._dataflow import sums
from haiku_aux._dataflow.depth import with_stack_kinds
from haiku_aux._dataflow.experts import find_expert_axes
from haiku_aux._dataflow.flow import Flow, Param, trace_flow
from haiku_aux._dataflow.graph import Convolution
from haiku_aux._dataflow.reading import ACTIVATION, Reading, anything
from haiku_aux._dataflow.uses import read_uses
from haiku_aux._dataflow.views import NO_AXES, Axes
from haiku_aux._info.axes import CONVOLUTION, REQUESTED_RANK, has_fan_axes
from haiku_aux._info.lookup import require_infos, with_infos
from haiku_aux._info.marks import mark_data, with_mark
from haiku_aux._info.record import KNOWN_ROLES, ROLES_WITH_FANS, Info, replace
from haiku_aux._info.unknown_roles import WHY_UNKNOWN
from haiku_aux._tree.paths import DictTree, Tree, from_keys

Readings = dict[Param, list[Reading]]


def infer_from_use(aux: Tree, model: AnyModel, /, *args: object, **kwargs: object) -> DictTree:
    """A new aux tree, with unknown roles and fan axes filled in from how `apply` uses them.

    It takes the arguments of `apply`, less params, state and rng, and traces it without allocating
    a parameter. It never overrides a rule or a tag. Where the uses do not settle a role, it records
    which roles they rule out. It also finds out which stack axes are depth.

    >>> model = hk.transform(lambda x: x @ hk.get_parameter("k", [2, 3], init=jnp.ones).T)
    >>> hka.infer_from_use(hka.describe(model, jnp.ones(3)), model, jnp.ones(3))["~"]["k"]
    Info('~/k', role='weight', shape=(2, 3), fan_in_axes=(1,), fan_out_axes=(0,))
    """
    models.check_model(model)
    infos = require_infos(aux, "infer_from_use")
    flow = trace_flow(model, infos, Arguments(args, kwargs), alternative="`hka.retag`")

    readings = {p: read_uses(p, flow) for p in flow.params.values() if _is_open(p.info)}
    _drop_expert_axes(readings, flow)
    _confirm_by_bias(readings, flow)

    def fill_all() -> dict[Param, Info]:
        return {param: _fill(param, readings) for param in flow.params.values()}

    filled = fill_all()
    if any(map(_is_open, filled.values())):
        _confirm_by_siblings(readings, list(filled.values()))
        weights = {param for param, info in fill_all().items() if info.role == "weight"}
        _recognize_inputs_of_weights(readings, weights, flow)
        filled = fill_all()
    marked = {param.key: _marking_convolution(info, param) for param, info in filled.items()}
    return with_infos(aux, from_keys(with_stack_kinds(marked, flow)))


def _marking_convolution(info: Info, param: Param) -> Info:
    """Fan axes do not tell a kernel's window from its channels, but other layouts part them."""
    if info.role != "weight" or info.source == "rule":
        return info
    for use in param.uses:
        convolution = use.node.detail
        if isinstance(convolution, Convolution) and use.value is use.node.inputs[1]:
            channels = use.view.layout[convolution.kernel_channel_axis]
            if len(channels) == 1:
                from_end = min(channels) - len(info.shape)
                return with_mark(info, CONVOLUTION, from_end, convolution.is_upsampling)
    return info


def _is_open(info: Info) -> bool:
    """Whether there is anything left to fill in."""
    if info.role == "unknown":
        return info.source is None
    return info.role in ROLES_WITH_FANS and not has_fan_axes(info)


def _drop_expert_axes(readings: Readings, flow: Flow) -> None:
    fused = [
        (param, use)
        for param, each in readings.items()
        for reading in each
        if len(param.long_axes(reading.fan_out)) > 1
        for use in param.uses
        if use.node is reading.layer
    ]
    for param, experts in find_expert_axes(fused, flow).items():
        if param in readings:
            readings[param] = [_without_axes(reading, experts) for reading in readings[param]]


def _without_axes(reading: Reading, axes: Axes) -> Reading:
    """An axis that holds both experts and their features stays a fan axis."""
    return reading._replace(
        fan_in=reading.fan_in - axes or reading.fan_in,
        fan_out=reading.fan_out - axes or reading.fan_out,
    )


def _confirm_by_bias(readings: Readings, flow: Flow) -> None:
    """A product that is given a bias is a layer, whatever its input."""
    if all(reading.is_sure or not reading.layer for each in readings.values() for reading in each):
        return
    for param in flow.params.values():
        is_bias = param.info.role == "bias" or Reading(("bias",)) in readings.get(param, ())
        if not is_bias:
            continue
        for use in param.uses:
            layer = sums.layer_awaiting_bias(use, flow) if use.node.op == "add" else None
            if layer and layer.kernel in readings:
                readings[layer.kernel] = [
                    reading._replace(roles=("weight",)) if reading.layer is layer.node else reading
                    for reading in readings[layer.kernel]
                ]


def _sibling_key(info: Info) -> Hashable:
    return info.module and info.module.classes and (info.module.classes, info.name)


def _fans_in_layer(info: Info, fan_in: Axes, fan_out: Axes) -> Hashable:
    stack_rank = len(info.stack_shape)
    fans = [frozenset(axis - stack_rank for axis in axes) for axes in (fan_in, fan_out)]
    return len(info.layer_shape), *fans


def _confirm_by_siblings(readings: Readings, infos: list[Info]) -> None:
    """Where a use cannot tell, the same parameter in another module of the same class may."""
    roles: dict[Hashable, set[str]] = collections.defaultdict(set)
    layouts = set()
    for info in infos:
        if _sibling_key(info) and info.role != "unknown":
            roles[_sibling_key(info)].add(info.role)
            fans = _fans_in_layer(info, frozenset(info.fan_in_axes), frozenset(info.fan_out_axes))
            layouts.add((_sibling_key(info), fans))

    def confirmed(info: Info, reading: Reading) -> Reading:
        key = _sibling_key(info)
        lies_alike = (key, _fans_in_layer(info, reading.fan_in, reading.fan_out)) in layouts
        if reading.layer and not reading.is_sure and lies_alike and len(roles[key]) == 1:
            return reading._replace(roles=tuple(roles[key]))
        return reading

    for param, each in readings.items():
        readings[param] = [confirmed(param.info, reading) for reading in each]


def _recognize_inputs_of_weights(readings: Readings, weights: set[Param], flow: Flow) -> None:
    """Of two parameters in a product, if one is a weight, the other is its input."""

    def settled(param: Param, reading: Reading) -> Reading:
        if reading.layer is None or reading.is_sure:
            return reading
        partners = {flow.matrix_in(operand) for operand in reading.layer.inputs} - {param}
        return ACTIVATION if partners & weights else reading

    for param, each in readings.items():
        readings[param] = [settled(param, reading) for reading in each]


def _verdict(readings: list[Reading]) -> Reading:
    """One reading for all the uses together."""
    if not readings:
        return anything("it is unused")
    readings = [reading for reading in readings if not reading.is_incidental] or readings
    tables = {(r.fan_in, r.fan_out) for r in readings if r.roles == ("embedding",)}
    if tables:  # A table may also be the readout, and some of its rows may be tokens.
        readings = [r for r in readings if (r.fan_out, r.fan_in) not in tables and r != ACTIVATION]

    sure = next((reading for reading in readings if reading.is_sure), None)
    same_fans = len({(reading.fan_in, reading.fan_out) for reading in readings}) == 1
    if sure and same_fans and all(_agrees(reading, sure) for reading in readings):
        return sure
    roles = tuple(role for role in KNOWN_ROLES if any(role in r.roles for r in readings))
    if sure:
        roles = tuple(dict.fromkeys([*roles, "other"]))
        return Reading(roles, doubt="its uses disagree")
    fans = (readings[0].fan_in, readings[0].fan_out) if same_fans else (NO_AXES, NO_AXES)
    return Reading(roles, *fans, doubt=max(readings, key=lambda r: len(r.roles)).doubt)


def _agrees(reading: Reading, sure: Reading) -> bool:
    """A doubtful use as a kernel agrees with a sure one, if it allows that role."""
    return reading.roles == sure.roles or bool(reading.layer and sure.roles[0] in reading.roles)


def _fill(param: Param, readings: Readings) -> Info:
    info = param.info
    if param not in readings:
        return info
    verdict = _verdict(readings[param])
    fan_in, fan_out = tuple(sorted(verdict.fan_in)), tuple(sorted(verdict.fan_out))
    stated = zip((info.fan_in_axes, info.fan_out_axes), (fan_in, fan_out))
    (layer_rank,) = mark_data(info, REQUESTED_RANK) or (len(info.shape),)
    if len(fan_in + fan_out) > layer_rank:
        verdict = anything("one of its axes holds several layers, and it is not clear which")
    elif any(old and old != new for old, new in stated):
        verdict = anything("its use contradicts the fan axes that it was given")
    elif info.role in verdict.roles and fan_in:  # The user gave the role, and the use has the axes.
        return replace(info, fan_in_axes=fan_in, fan_out_axes=fan_out)
    if info.role != "unknown":
        return info
    if verdict.is_sure:
        (role,) = verdict.roles
        return replace(
            info, role=role, source="use", fan_in_axes=fan_in, fan_out_axes=fan_out, ruled_out=()
        )
    return with_mark(
        replace(info, ruled_out=_ruled_out(param, verdict)), WHY_UNKNOWN, verdict.doubt
    )


def _ruled_out(param: Param, verdict: Reading) -> tuple[str, ...]:
    excluded = {role for role in KNOWN_ROLES if role not in verdict.roles}
    # A vector acts as a kernel only in a product, or once it is reshaped to a matrix.
    is_vector = len(param.info.layer_shape) < 2
    may_be_kernel = any(u.node.op == "contract" or len(u.view.varying_axes) > 1 for u in param.uses)
    if is_vector and not may_be_kernel:
        excluded.add("weight")
    if not param.long_axes(frozenset(range(len(param.info.shape)))):
        excluded.add("embedding")
    return tuple(role for role in KNOWN_ROLES if role in excluded)
