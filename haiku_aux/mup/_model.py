"""`mup.wrap`."""

import dataclasses
from typing import Any

import haiku as hk

from haiku_aux._capture import models
from haiku_aux._capture.annotated_model import annotated_model, no_aux
from haiku_aux._capture.creation_log import CreatedParam
from haiku_aux._capture.models import AnyModel, Arguments, Function, Model
from haiku_aux._dataflow.flow import Flow, trace_flow
from haiku_aux._info.complete import ensure_wrapped
from haiku_aux._info.lookup import in_creation_order, require_infos, with_info
from haiku_aux._info.marks import RETAGGED, mark_data
from haiku_aux._info.record import Info, replace
from haiku_aux._info.tags import Tags
from haiku_aux._select.masks import selected_paths
from haiku_aux._select.selectors import Selector
from haiku_aux._tree.box import ParamAndAux, box, unbox
from haiku_aux._tree.paths import (
    DictTree,
    Key,
    Tree,
    TreeOf,
    by_key,
    check_same_paths,
    from_keys,
    map_paths,
)
from haiku_aux.mup._check_attention import check_attention
from haiku_aux.mup._check_shapes import check_shapes
from haiku_aux.mup._check_uses import check_uses
from haiku_aux.mup._fold import with_fold_plan
from haiku_aux.mup._growth import Pair, growth_to, is_under_mup, with_growth
from haiku_aux.mup._initial import Rescaler, TracingRunner
from haiku_aux.mup._markers import Marker, markers_of, markers_scaling

_FIELDS_FROM_BASE = ("role", "source", "ruled_out", "fan_in_axes", "fan_out_axes", "axes")


def wrap(model: Model, base: Tree, readout: Selector | None = None) -> Model:
    """The model under muP, so that a learning rate tuned at the base width suits this one.

    `init` returns boxes, as under `hka.wrap`, with rescaled values. Each `Info` gets the tags
    `mup_in` and `mup_out`: how much its input and output grew. `apply` scales the readout and
    attention, so use this model's, or `mup.fold`. At the base width both are the plain model's.

    Args:
        model: a transformed model, wrapped or not.
        base: `hka.describe` of the same model at the base width. Roles, axes and whatever
            `retag` has set are taken from it.
        readout: selects the output layer. Leave it out if `mup.readout` marks a tied one.

    >>> mlp = lambda width: hk.transform(lambda x: hk.nets.MLP([width, width, 2])(x))
    >>> base = hka.describe(mlp(8), jnp.ones(3))
    >>> model = hka.mup.wrap(mlp(32), base, readout=hka.where(path="*linear_2/*"))
    >>> hka.describe(model, jnp.ones(3))["mlp/~/linear_2"]["w"].tags
    {'mup_in': 4.0, 'mup_out': 1.0}
    """
    models.check_model(model)
    base_infos = require_infos(base, "`base` of mup.wrap")
    readouts = selected_paths(base, readout)
    mup = _Parametrization(model, base_infos, markers_of(in_creation_order(base_infos)), readouts)
    wrapped = annotated_model(
        ensure_wrapped(model), no_aux, mup.finish_init, runner=TracingRunner()
    )
    return models.rebuild(wrapped, around_apply=mup.around_apply)


@dataclasses.dataclass
class _Parametrization:
    """One wide model, and what it is compared with."""

    plain_model: AnyModel
    base: TreeOf[Info]
    base_markers: tuple[Marker, ...]
    readouts: set[str]
    rescaler: Rescaler = dataclasses.field(default_factory=Rescaler)
    checked_applies: set[Function] = dataclasses.field(default_factory=set)

    def finish_init(
        self, boxed: DictTree, log: dict[Key, CreatedParam], arguments: Arguments
    ) -> DictTree:
        """Checks the wide model, rescales its values and records their growth."""
        check_same_paths(base=self.base, model=boxed)
        wide = by_key(require_infos(map_paths(lambda _, leaf: leaf.aux, boxed), "mup.wrap"))
        if any(map(is_under_mup, wide.values())):
            raise ValueError("This model is already under muP. Pass the plain model to `mup.wrap`.")
        base = by_key(self.base)
        pairs = {key: Pair(base[key], wide[key]) for key in log}
        check_shapes(list(pairs.values()), self.base_markers, self.readouts)

        infos = {key: with_growth(_with_base_fields(pair), pair) for key, pair in pairs.items()}
        if callable(self.plain_model.apply) and any(pair.grows for pair in pairs.values()):
            infos = with_fold_plan(infos, self._checked_flow(self.plain_model, pairs, arguments))

        for (module, name), info in infos.items():
            leaf, pair = boxed[module][name], pairs[module, name]
            run = log[module, name].initializer_run
            param = self.rescaler.rescaled(leaf.param, pair, info, run)
            boxed[module][name] = box(param, with_info(leaf.aux, info), info.path)
        return boxed

    def _checked_flow(self, model: AnyModel, pairs: dict[Key, Pair], arguments: Arguments) -> Flow:
        def naming_markers(apply: Function, /, *args: object, **kwargs: object) -> Any:
            with markers_scaling(self.base_markers, only_names=True):
                return apply(*args, **kwargs)

        infos = from_keys({key: _with_base_fields(pair) for key, pair in pairs.items()})
        model = models.rebuild(model, around_apply=naming_markers)  # type: ignore[type-var]
        flow = trace_flow(model, infos, arguments, alternative="Python numbers for those arguments")
        check_uses(flow, pairs)
        check_attention(flow, pairs)
        return flow

    def around_apply(self, apply: Function, params: Tree, /, *args: Any, **kwargs: Any) -> Any:
        """Runs one of the model's `apply` functions with muP's scaling."""
        if not callable(self.plain_model.apply) and apply not in self.checked_applies:
            self._check_one_of_several(apply, params, args, kwargs)
            self.checked_applies.add(apply)
        with markers_scaling(self.base_markers):
            return apply(_with_readouts_divided(params, self.base), *args, **kwargs)

    def _check_one_of_several(
        self, apply: Function, params: Tree, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """Only a first call tells the arguments of each function of a multi-transform."""
        base = by_key(self.base)
        arrays = {key: unbox(leaf) for key, leaf in by_key(params).items() if key in base}
        pairs = {
            key: Pair(base[key], replace(base[key], shape=array.shape, dtype=array.dtype))
            for key, array in arrays.items()
        }
        if not any(pair.grows for pair in pairs.values()):
            return
        leading = models.leading_arguments(self.plain_model, apply)[1:]
        by_name = dict(zip(leading, args)) | {k: v for k, v in kwargs.items() if k in leading}
        own = Arguments(args[len(leading) :], {k: v for k, v in kwargs.items() if k not in leading})

        def stateless(params: Tree, rng: object, *args: object, **kwargs: object) -> object:
            state_and_rng = [rng if name == "rng" else by_name[name] for name in leading]
            return apply(params, *state_and_rng, *args, **kwargs)

        self._checked_flow(hk.Transformed(self.plain_model.init, stateless), pairs, own)


def _with_base_fields(pair: Pair) -> Info:
    """The wide record, with what `infer_from_use` and `retag` have added to the base."""
    base, wide = pair
    retagged = mark_data(base, RETAGGED) or ()
    # A tag that the model itself sets may follow the width, and then the wide model's holds.
    tags = {key: tag for key, tag in base.tags.items() if key in retagged or key not in wide.tags}
    fields = {name: getattr(base, name) for name in _FIELDS_FROM_BASE}
    if base.role == "unknown" and wide.role != "unknown":
        fields = {}
    kinds = base.stack_kinds if "unknown" not in base.stack_kinds else wide.stack_kinds
    own_kinds = {mark.kind for mark in wide.marks}
    marks = (*wide.marks, *[mark for mark in base.marks if mark.kind not in own_kinds])
    return replace(wide, tags=Tags({**wide.tags, **tags}), stack_kinds=kinds, marks=marks, **fields)


def _with_readouts_divided(params: Tree, base: TreeOf[Info]) -> DictTree:
    """Dividing a readout's weights divides its input, and needs no hook inside any stack."""
    result = {module: dict(bundle) for module, bundle in params.items()}
    for (module, name), leaf in by_key(params).items():
        info = base.get(module, {}).get(name)
        if info and info.role == "weight":
            growth = growth_to(info, unbox(leaf).shape)
            if growth.is_narrowing:
                divided = unbox(leaf) / growth.fan_in
                is_boxed = isinstance(leaf, ParamAndAux)
                result[module][name] = box(divided, leaf.aux, info.path) if is_boxed else divided
    return result
