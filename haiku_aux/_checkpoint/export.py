"""`export`: the inverse of `restore`."""

import collections
from collections.abc import Iterator

import numpy as np

from haiku_aux._checkpoint import arrays, layouts
from haiku_aux._checkpoint.faults import Faults
from haiku_aux._checkpoint.plan import Index, leading_indices
from haiku_aux._checkpoint.rules import Bindings, Rename, Rule, parse_rules
from haiku_aux._info.axes import slice_along_leading_axes
from haiku_aux._info.compatible import assert_compatible
from haiku_aux._info.lookup import require_infos
from haiku_aux._info.marks import conversion_factor
from haiku_aux._info.record import Info
from haiku_aux._tree.paths import Tree, items


def export(
    params: Tree, aux: Tree, *, rename: Rename | None = None, layout: str
) -> dict[str, np.ndarray]:
    """The parameters under another library's names and layout: the inverse of `restore`.

    It takes the same rules, and returns arrays that `safetensors.numpy.save_file` can write. A
    parameter that no rule leads to keeps its path as its name.

    >>> model = hka.wrap(hk.transform(lambda x: hk.Linear(2, False)(x)))
    >>> params, aux = hka.split(model.init(jax.random.key(0), jnp.ones(3)))
    >>> hka.export(params, aux, rename={"fc.weight": "linear/w"}, layout="torch")["fc.weight"].shape
    (2, 3)
    """
    assert_compatible(params, aux, dtypes=False)
    exporter = _Exporter(dict(items(params)), dict(items(require_infos(aux, "export"))))
    for rule in parse_rules(rename, layout):
        exporter.apply(rule)
    for path in list(exporter.remaining):
        exporter.add(path, (), [path], (), layout)
    return exporter.tensors()


class _Exporter:
    def __init__(self, params: dict[str, object], infos: dict[str, Info]) -> None:
        self._params = params
        self._infos = infos
        self._faults = Faults()
        self._slices: dict[str, dict[Index, np.ndarray]] = collections.defaultdict(dict)
        self.remaining = dict.fromkeys(infos)

    def apply(self, rule: Rule) -> None:
        """Exports the parameters that this rule leads to, and no earlier one does."""
        matches = list(self._matches(rule))
        if not matches:
            shapes = {path: info.shape for path, info in self._infos.items()}
            self._faults.add("These rules lead to no parameter", rule.targets[0].text, "", shapes)
        for paths, bindings in matches:
            source_index = tuple(int(bindings[name]) for name in rule.source_indices)
            for index in leading_indices(self._infos[paths[0]].shape, len(rule.stack_indices)):
                numbers = dict(zip(rule.stack_indices, map(str, index)))
                name = rule.source.fill(bindings | numbers)
                self.add(name, source_index, paths, index, rule.layout)

    def _matches(self, rule: Rule) -> Iterator[tuple[list[str], Bindings]]:
        for path in self.remaining:
            bindings = rule.targets[0].match(path)
            if bindings is not None:
                paths = [path, *[target.fill(bindings, self._infos) for target in rule.targets[1:]]]
                if all(each in self.remaining for each in paths):
                    yield paths, bindings

    def add(
        self, name: str, source_index: Index, paths: list[str], index: Index, layout: str
    ) -> None:
        """Makes a tensor, or a slice of one, of these parameters' slices at `index`."""
        for path in paths:
            self.remaining.pop(path, None)
        if source_index in self._slices[name]:
            self._faults.add("These names are given more than once", name, f"also to {paths[0]}")
        try:
            self._slices[name][source_index] = self._fused(paths, index, layout)
        except ValueError as error:
            self._faults.add("These cannot be converted", ", ".join(paths), f"to {name}: {error}")

    def _fused(self, paths: list[str], index: Index, layout: str) -> np.ndarray:
        infos = [self._infos[path] for path in paths]
        for info in infos:
            conversion_factor(info, None)  # It raises if the values mean nothing without the aux.
        usual = [
            layouts.arrangements(slice_along_leading_axes(i, len(index)), layout)[0] for i in infos
        ]
        if layouts.fused_shape(usual) is None:
            raise ValueError("they cannot lie side by side along their fan-out")
        parts = [
            arrangement.to_file(arrays.slice_at(arrays.on_host(self._params[path]), index))
            for path, arrangement in zip(paths, usual)
        ]
        return np.concatenate(parts, usual[0].fan_out_axis) if len(parts) > 1 else parts[0]

    def tensors(self) -> dict[str, np.ndarray]:
        """All the tensors, each in memory of its own and in C order."""
        tensors = {}
        for name, slices in self._slices.items():
            stack_shape = tuple(max(indices) + 1 for indices in zip(*slices))
            shapes = {part.shape for part in slices.values()}
            if len(shapes) == 1 and set(slices) == set(np.ndindex(stack_shape)):
                stacked = np.array([slices[index] for index in np.ndindex(stack_shape)], order="C")
                tensors[name] = stacked.reshape(stack_shape + shapes.pop())
            elif slices:
                detail = f"from the layers {sorted(slices)}, of shapes {sorted(shapes)}"
                self._faults.add("These cannot be stacked", name, detail)
        self._faults.raise_if_any()
        return tensors
