"""Refuses a wide model that muP cannot scale, as far as the trace of its `apply` shows that."""

import haiku as hk

from haiku_aux._dataflow.flow import Flow
from haiku_aux._dataflow.graph import REARRANGING, Value, dependents
from haiku_aux._dataflow.kernels import sides_of
from haiku_aux._dataflow.views import Form, Use
from haiku_aux._info.record import ROLES_WITH_FANS
from haiku_aux._select.selectors import where
from haiku_aux._tree.paths import Key
from haiku_aux.mup._growth import Pair
from haiku_aux.mup._markers import scaling_named

_IS_CODEBOOK = where(module=hk.nets.VectorQuantizer).optional()  # Its products only pick a code.
_IS_RECURRENT = where(within=hk.RNNCore).optional()


def check_uses(flow: Flow, pairs: dict[Key, Pair]) -> None:
    """`flow` must be traced with the markers naming their values."""
    widening = [
        flow.params[key].value
        for key, pair in pairs.items()
        if pair.growth.fan_out != 1 and pair.base.role not in ("bias", "norm")
    ]
    wide_values = dependents(widening)
    for key, pair in pairs.items():
        if not pair.grows or pair.base.role not in ROLES_WITH_FANS or _IS_CODEBOOK(pair.base):
            continue
        param = flow.params[key]
        for use in param.uses:
            if not use.is_final or use.view.form is Form.STATISTIC or use.node.op == "output":
                continue
            if pair.base.role == "weight" and pair.growth.is_narrowing:
                _check_divided_weight(pair, use)
            elif _is_readout(pair, use, flow):
                _check_tied_readout(pair, use)
            if pair.growth.fan_in != 1:
                _check_input_is_wide(pair, use, wide_values)


def _check_input_is_wide(pair: Pair, use: Use, wide_values: set[Value]) -> None:
    others = [value for value in use.node.inputs if value is not use.value]
    if use.node.op != "contract" or any(x in wide_values or not x.from_input for x in others):
        return
    # A recurrent core may be given its own state as an argument. That matrix is as wide as it.
    base, wide = pair
    fits_own_state = all(info.fan_out % info.fan_in == 0 for info in (base, wide))  # type: ignore[operator]
    if _IS_RECURRENT(base) and (pair.row_blocks or (fits_own_state and len(set(pair.growth)) == 1)):
        return
    raise ValueError(
        f"{base.path!r} reads the model's input, whose size is not the same in `base`: the shape "
        f"is {base.shape} there and {wide.shape} here. Describe `base` on an input of the same "
        "size."
    )


def _check_divided_weight(pair: Pair, use: Use) -> None:
    """We divide a readout's weights, which must come to the same as dividing its input."""
    path = pair.base.path
    if use.view.form is not Form.PLAIN:
        raise ValueError(
            f"{path!r} maps the width to a fixed size, so muP must divide it by the growth, but "
            "it is normalized or otherwise changed before it is used, which would undo that. "
            "Leave this layer out of the getter or the code that changes it."
        )
    is_product = use.node.op == "contract"
    summed = use.view.along(sides_of(use.node, use.value).inputs) if is_product else None
    if use.view.lookup or (summed is not None and pair.ratio(summed) == 1):
        raise ValueError(
            f"{path!r} is a readout, which muP divides by the growth, but it also serves as an "
            "input layer. Give it the role 'embedding' in `base`, with the fixed axis as "
            "`fan_in_axes`, and write `hka.mup.readout(h)` before the readout."
        )
    if is_product and any(_marker_before(value) == "readout" for value in use.node.inputs):
        raise ValueError(
            f"{path!r} follows `mup.readout`, and would be divided by the width twice. The "
            "marker is for tied readouts: drop it, or call this layer before it."
        )


def _is_readout(pair: Pair, use: Use, flow: Flow) -> bool:
    """Whether this use sums a wide activation into an output of fixed size."""
    if use.node.op != "contract" or flow.has_kernel_besides(use.node, use.value):
        return False
    sides = sides_of(use.node, use.value)
    summed, kept = use.view.along(sides.inputs), use.view.along(sides.outputs)
    return pair.ratio(summed) != 1 and pair.ratio(kept) == 1 and not pair.growth.is_hidden


def _check_tied_readout(pair: Pair, use: Use) -> None:
    markers = {_marker_before(value) for value in use.node.inputs}
    compared_as_keys = "query" in markers  # As attention does with a table of relative positions.
    if "readout" not in markers and not compared_as_keys:
        raise ValueError(
            f"{pair.base.path!r} also serves as a readout, whose output would grow with the width. "
            "Mark its input, right before the product: `hka.mup.readout(h) @ embeddings.T`. If "
            "the product gives attention scores, mark the queries with `hka.mup.query`."
        )


def _marker_before(value: Value) -> str | None:
    """The kind of the marker that this value is proportional to, if there is one."""
    node = value.source
    if node is None:
        return None
    scaling = scaling_named(node.detail)
    if scaling:
        return scaling.kind
    if node.op in REARRANGING or node.op == "div":
        return _marker_before(node.inputs[0])
    if node.op in ("mul", "select_n"):
        learned = [part for part in node.inputs if part.is_learned]
        return _marker_before(learned[0]) if len(learned) == 1 else None
    return None
