"""Works out, from names and shapes alone, which tensor fills which parameter."""

import collections
import dataclasses
import fnmatch
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from haiku_aux._checkpoint import layouts
from haiku_aux._checkpoint.faults import Faults
from haiku_aux._checkpoint.layouts import Arrangement, Shape, UnknownLayout
from haiku_aux._checkpoint.rules import Rule
from haiku_aux._checkpoint.sources import Source, Tensor
from haiku_aux._info.axes import slice_along_leading_axes
from haiku_aux._info.marks import conversion_factor
from haiku_aux._info.record import Info

Index = tuple[int, ...]


class Piece(NamedTuple):
    """A parameter, or a slice of its stack, as it comes from a tensor."""

    path: str
    layer: Index
    arrangement: Arrangement
    factor: float


class Transfer(NamedTuple):
    """A tensor, or a slice of it, and the pieces that lie side by side in it."""

    name: str
    layer: Index
    shape: Shape
    pieces: list[Piece]


class Route(NamedTuple):
    """Where the rules send a tensor, or a slice of it."""

    source_index: Index
    paths: list[str]
    target_index: Index
    layout: str


def leading_indices(shape: Shape, rank: int) -> Iterator[Index]:
    """Each index into so many leading axes. A missing axis has size 1, to be refused later."""
    return np.ndindex((*shape, *[1] * rank)[:rank])


def routes_of(name: str, tensor: Tensor, rule: Rule, existing: dict[str, Info]) -> Iterator[Route]:
    """One route, or one for each slice if the rule unstacks the tensor."""
    bindings = rule.source.match(name) or {}
    target_index = tuple(int(bindings[placeholder]) for placeholder in rule.stack_indices)
    for source_index in leading_indices(tensor.shape, len(rule.source_indices)):
        bindings.update(zip(rule.source_indices, map(str, source_index)))
        paths = [target.fill(bindings, existing) for target in rule.targets]
        yield Route(source_index, paths, target_index, rule.layout)


def first_rule_for(name: str, rules: list[Rule]) -> Rule | None:
    """The first rule that matches decides."""
    return next((rule for rule in rules if rule.source.match(name) is not None), None)


@dataclasses.dataclass
class Planner:
    """Finds all the transfers, and all that is wrong."""

    source: Source
    targets: dict[str, Info]
    fresh: set[str]
    rules: list[Rule]
    layout: str
    unused: Sequence[str]

    def __post_init__(self) -> None:
        self.faults = Faults()
        self.transfers: list[Transfer] = []
        self.left_over: list[str] = []
        # For each parameter, the slices that some tensor is sent to, whether or not it fits.
        self._claims: dict[str, list[tuple[Index, str]]] = collections.defaultdict(list)

    def plan(self) -> list[Transfer]:
        """The transfers. It raises one error with every fault, if there is any."""
        used_rules = set()
        strays = {}
        for name, tensor in self.source.tensors.items():
            rule = first_rule_for(name, self.rules)
            used_rules.add(rule)
            as_it_is = [Route((), [name], (), self.layout)]
            routes = list(routes_of(name, tensor, rule, self.targets)) if rule else as_it_is
            why_not = [self._take(name, tensor, route) for route in routes]
            if any(why_not):
                self.left_over.append(name)
                if not self._may_be_unused(name):
                    strays[name] = next(filter(None, why_not))

        missing = [
            path for path in self.targets if path not in self._claims and path not in self.fresh
        ]
        self._report_names(strays, missing)
        for path, claims in self._claims.items():
            self._check_filled_once(self.targets[path], claims)
        self._report_idle_patterns(used_rules)
        self.faults.raise_if_any()
        return self.transfers

    def _may_be_unused(self, name: str) -> bool:
        return any(matches_glob(name, glob) for glob in self.unused)

    def _take(self, name: str, tensor: Tensor, route: Route) -> str | None:
        """Adds the route's transfer, or says why the tensor is left over."""
        absent = [path for path in route.paths if path not in self.targets]
        if absent:
            for path in set(route.paths) - set(absent):  # The one fault is enough.
                self._claims[path].append((route.target_index, name))
            if absent == [name]:
                return "no rule matches it"
            return f"its rule leads to {absent[0]}, which the model lacks"
        if self.fresh.issuperset(route.paths):
            return f"`fresh` selects {route.paths[0]}, so that is not loaded"
        infos = [self.targets[path] for path in route.paths]
        if any(i >= size for info in infos for i, size in zip(route.target_index, info.shape)):
            layer = _shown(route.target_index)
            return f"{route.paths[0]}, of shape {infos[0].shape}, has no layer {layer}"

        for path in route.paths:
            self._claims[path].append((route.target_index, name))
        try:
            transfer = self._transfer(name, tensor, route, infos)
        except ValueError as error:
            self.faults.add(
                "These cannot be converted", name, f"to {', '.join(route.paths)}: {error}"
            )
        else:
            if transfer:
                self.transfers.append(transfer)
        return None

    def _transfer(
        self, name: str, tensor: Tensor, route: Route, infos: list[Info]
    ) -> Transfer | None:
        for info in infos:
            _check_cast(tensor.dtype, info.dtype)
        slices = [slice_along_leading_axes(info, len(route.target_index)) for info in infos]
        options = [layouts.arrangements(each, route.layout, tensor.info) for each in slices]
        factors = [conversion_factor(tensor.info, info) for info in infos]

        given = tensor.shape[len(route.source_index) :]
        wanted = []
        for arrangements in itertools.product(*options):
            shape = layouts.fused_shape(arrangements)
            if shape is not None and layouts.without_ones(shape) == layouts.without_ones(given):
                pieces = [
                    Piece(path, route.target_index, arrangement, factor)
                    for path, arrangement, factor in zip(route.paths, arrangements, factors)
                ]
                return Transfer(name, route.source_index, shape, pieces)
            if shape is not None:
                wanted.append(shape)
        if not wanted:
            raise UnknownLayout("they cannot lie side by side along their fan-out")
        paths = " with ".join(route.paths)
        detail = f"is {given}, but {paths} takes {wanted[0]} in the layout {route.layout!r}"
        if len(given) > 1 and sorted(given) == sorted(wanted[0]):
            detail += ". Is it in the other layout?"
        self.faults.add("These shapes do not fit", name, detail)
        return None

    def _report_names(self, strays: dict[str, str], missing: list[str]) -> None:
        stray_shapes = {name: self.source.tensors[name].shape for name in strays}
        missing_shapes = {path: self.targets[path].shape for path in missing}

        def could_fill(name: str, path: str) -> bool:
            info = self.targets[path]
            sizes = [sorted(layouts.without_ones(s)) for s in (info.shape, info.layer_shape)]
            return sorted(layouts.without_ones(stray_shapes[name])) in sizes

        for path in missing:
            self.faults.add(
                "Nothing fills these parameters. Add a rule, or select them with `fresh`",
                path,
                str(missing_shapes[path]),
                candidates=stray_shapes,
                fits=functools.partial(could_fill, path=path),
            )
        for name, reason in strays.items():
            self.faults.add(
                "These tensors are left over. Add a rule, or a glob in `unused`",
                name,
                f"{stray_shapes[name]}: {reason}",
                candidates=missing_shapes,
                fits=functools.partial(could_fill, name),
            )

    def _check_filled_once(self, info: Info, claims: list[tuple[Index, str]]) -> None:
        rank = min(max(len(index) for index, _ in claims), len(info.shape))
        counts = np.zeros(info.shape[:rank], int)
        for index, _ in claims:
            if all(i < size for i, size in zip(index, counts.shape)):
                counts[index[:rank]] += 1
        if (counts > 1).any():
            twice = tuple(np.argwhere(counts > 1)[0])
            names = [name for index, name in claims if index == twice[: len(index)]]
            self.faults.add(
                "These parameters are filled more than once",
                info.path,
                f"from {' and '.join(names)}",
            )
        elif not counts.all() and info.path not in self.fresh:
            gaps = ", ".join(_shown(index) for index in np.argwhere(counts == 0))
            self.faults.add(
                "These stacks are not filled", info.path, f"{info.shape} lacks the layers {gaps}"
            )

    def _report_idle_patterns(self, used_rules: set[Rule | None]) -> None:
        shapes = {name: tensor.shape for name, tensor in self.source.tensors.items()}
        for rule in self.rules:
            if rule not in used_rules:
                is_shadowed = any(rule.source.match(name) is not None for name in shapes)
                detail = "an earlier rule takes all its names" if is_shadowed else ""
                self.faults.add("These rules match no tensor", rule.source.text, detail, shapes)
        for glob in self.unused:
            if not any(matches_glob(name, glob) for name in shapes):
                self.faults.add("These globs of `unused` match no tensor", glob, "", shapes)


def matches_glob(name: str, glob: str) -> bool:
    """Whether one of the globs of `unused` covers this tensor."""
    glob = glob.replace("//", "/")
    return name == glob or fnmatch.fnmatchcase(name, glob)


def _shown(index: Iterable[int]) -> str:
    return ".".join(map(str, index))


def _check_cast(source: np.dtype | str, target: np.dtype) -> None:
    """Raises unless a cast keeps the values. Integers where floats belong are quantized."""
    if isinstance(source, str):
        raise ValueError(
            f"it is a {source}. Convert it to a NumPy or JAX array of a usual dtype first"
        )
    kinds = (jnp.floating, jnp.complexfloating, jnp.integer, jnp.bool_)
    if not any(jnp.issubdtype(source, kind) and jnp.issubdtype(target, kind) for kind in kinds):
        raise ValueError(
            f"it holds {source}, and the parameter {target}. Dequantize or cast it yourself"
        )
