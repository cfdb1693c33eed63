"""Refuses hand-written attention that has no marker, if the size of a head may have grown."""

import collections
from collections.abc import Iterator

from haiku_aux._dataflow.flow import Flow, Param
from haiku_aux._dataflow.graph import Node, Value
from haiku_aux._dataflow.kernels import result_layout, sides_of, softmax_follows
from haiku_aux._dataflow.views import Layout, follow_layout, operations_after, stored_axes
from haiku_aux._errors import listing
from haiku_aux._info.record import ROLES_WITH_FANS, Info
from haiku_aux._tree.paths import Key
from haiku_aux.mup._growth import Pair
from haiku_aux.mup._markers import scaling_named

_KEEP_TAG = "mup_keep_attention"
# How many operations may lie before the scores, such as norms and rotations, and after them.
_REACH_TO_SCORES = 200
_REACH_TO_SOFTMAX = 24


def check_attention(flow: Flow, pairs: dict[Key, Pair]) -> None:
    """One matrix for all the heads does not show whether they grew in size or in number."""
    unmarked = _unmarked_scores(flow)
    if not unmarked:
        return
    projections: dict[Node, dict[str, Info]] = collections.defaultdict(dict)
    for key, pair in pairs.items():
        if not pair.grows or pair.base.role not in ROLES_WITH_FANS:
            continue
        for node, value, layout in _following(flow.params[key]):
            if node in unmarked:
                summed = stored_axes(layout[axis] for axis in sides_of(node, value).inputs)
                if pair.ratio(summed) != 1:
                    projections[node][pair.base.path] = pair.base

    for infos in projections.values():
        if not any(info.tags.get(_KEEP_TAG) for info in infos.values()):
            raise ValueError(
                f"The outputs of {listing(infos)} grow, and are summed into attention scores that "
                "muP does not scale. Mark the queries with `hka.mup.query(q)`, which changes "
                "nothing if only the number of heads grows. If the scores are right as they are, "
                f"say so on these parameters: `base = hka.retag(base, where, {_KEEP_TAG}=True)`."
            )


def _unmarked_scores(flow: Flow) -> set[Node]:
    """The products of two activations that a softmax follows, and that no marker comes before."""
    scores: set[Node] = set()
    marked: set[Node] = set()
    for value in flow.learned:
        node = value.source
        if node is None:
            continue
        if scaling_named(node.detail):
            marked.update(operations_after(value, _REACH_TO_SCORES))
        is_of_activations = node.op == "contract" and not flow.has_kernel_besides(node, value)
        if is_of_activations and softmax_follows(node, _REACH_TO_SOFTMAX):
            scores.add(node)
    return scores - marked


def _following(param: Param) -> Iterator[tuple[Node, Value, Layout]]:
    """The operations on what this weight or table gives, with where its axes lie in each."""
    for use in param.uses:
        start, layout = use.value, use.view.layout
        if use.node.op == "contract" and not use.view.lookup:
            start, layout = use.node.outputs[0], result_layout(use.node, use.value, layout)
        yield from follow_layout(start, layout, _REACH_TO_SCORES)
