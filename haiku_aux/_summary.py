"""A table of the parameters, for terminals and notebooks."""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from tabulate import tabulate

from haiku_aux._info.axes import has_fan_axes
from haiku_aux._info.lookup import find_info, map_infos
from haiku_aux._info.record import ROLES, Info
from haiku_aux._select.masks import map_user_function, mask
from haiku_aux._select.selectors import Where
from haiku_aux._tree.paths import Tree, by_key, check_same_paths, map_paths

_HEADERS = ("path", "role", "shape", "fan in", "fan out", "size", "tags", "aux")
_MOST_NUMBERS_SHOWN = 1000
_ALIGNED_RIGHT = ("fan in", "fan out", "size", "parameters", "share")


class _Table(NamedTuple):
    headers: list[str]
    rows: list[list[str]]


class _ElidedInfo:
    """Stands for the `Info` in the aux column, since the other columns show it."""

    def __repr__(self) -> str:
        return "Info"


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """What `summary` returns. It prints as text, and shows as HTML in a notebook."""

    tables: list[_Table]

    def _render(self, style: str) -> list[str]:
        return [
            tabulate(
                rows,
                headers,
                tablefmt=style,
                disable_numparse=True,
                colalign=["right" if h in _ALIGNED_RIGHT else "left" for h in headers],
            )
            for headers, rows in self.tables
            if rows
        ]

    def __repr__(self) -> str:
        return "\n\n".join(self._render("simple")) or "No parameters."

    def _repr_html_(self) -> str:
        # Notebooks align cells to the right, and typeset text between dollar signs.
        html = "\n".join(self._render("html")) or "No parameters."
        for cell in ("td", "th"):
            html = html.replace(f"<{cell}>", f'<{cell} style="text-align: left;">')
        return f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'


def summary(aux: Tree, /, **columns: Callable[[Any], object] | Tree) -> Summary:
    """A table of the parameters in creation order, with totals by role.

    Each keyword adds a column: a function of the aux value, such as a `where`, or a tree like
    `aux`, such as a mask or the result of `norms`. Stack axes are shown before an `x`.

    >>> aux = hka.describe(hk.transform(lambda x: hk.Linear(2)(x)), jnp.ones(3))
    >>> print(hka.summary(aux, decay=hka.where(role="weight")))
    path      role    shape      fan in    fan out    size  decay
    --------  ------  -------  --------  ---------  ------  -------
    linear/w  weight  (3, 2)          3          2       6  True
    linear/b  bias    (2,)                               2  False
    <BLANKLINE>
    role      parameters    size    share
    ------  ------------  ------  -------
    weight             1       6    75.0%
    bias               1       2    25.0%
    total              2       8   100.0%
    """
    infos = by_key(map_paths(find_info, aux))
    known_infos = [info for info in infos.values() if info]
    keys = list(infos)
    if len(known_infos) == len(keys):
        order = {key: info.order for key, info in zip(keys, known_infos)}
        keys.sort(key=order.__getitem__)

    values = by_key(aux)
    cells = [{"path": "/".join(key), **_cells(values[key], infos[key])} for key in keys]
    headers = [header for header in _HEADERS if any(row.get(header) for row in cells)]
    extra_columns = [by_key(_column(aux, name, column)) for name, column in columns.items()]
    rows = []
    for key, row in zip(keys, cells):
        own = [row.get(header) for header in headers]
        extra = [column[key] for column in extra_columns]
        rows.append([_text(cell) for cell in own + extra])
    return Summary([_Table([*headers, *columns], rows), _totals(known_infos)])


def _column(aux: Tree, name: str, column: Callable[[Any], object] | Tree) -> Tree:
    if isinstance(column, Where):
        return mask(aux, column)
    if isinstance(column, Mapping):
        check_same_paths(**{"aux": aux, f"the column {name}": column})
        return column
    if not callable(column):
        raise TypeError(f"The column {name!r} must be a function of aux, or a tree like aux.")
    return map_user_function(column, aux)


def _cells(value: object, info: Info | None) -> dict[str, object]:
    if info is None:
        return {"aux": repr(value)}
    cells: dict[str, object] = {}
    if value is not info:
        cells["aux"] = repr(map_infos(lambda _: _ElidedInfo(), value))
    if has_fan_axes(info):
        cells.update({"fan in": info.fan_in, "fan out": info.fan_out})
    return {
        "role": _role(info),
        "shape": " x ".join(map(str, (*info.stack_shape, info.layer_shape))),
        "size": f"{info.size:,}",
        "tags": ", ".join(f"{key}={_text(tag)}" for key, tag in info.tags.items()),
        **cells,
    }


def _role(info: Info) -> str:
    if info.source == "use":
        return f"{info.role} (from use)"
    return "unknown (no weight)" if "weight" in info.ruled_out else info.role


def _text(value: object) -> str:
    """The value on one line, with no character that a terminal would act on."""
    if value is None:
        return ""
    if _is_array_of_floats(value):  # Such as the norms of a stack's layers.
        return " ".join(f"{number:.4g}" for number in np.asarray(value, float).flat)
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else repr(" ".join(text.split()))[1:-1]


def _is_array_of_floats(value: object) -> bool:
    if isinstance(value, jax.core.Tracer) or not isinstance(value, jax.Array | np.ndarray):
        return False
    return value.size <= _MOST_NUMBERS_SHOWN and jax.dtypes.issubdtype(value.dtype, np.floating)


def _totals(infos: list[Info]) -> _Table:
    counts: collections.Counter[str] = collections.Counter()
    sizes: collections.Counter[str] = collections.Counter()
    for info in infos:
        for role in (info.role, "total"):
            counts[role] += 1
            sizes[role] += info.size
    rows = []
    for role in (*ROLES, "total"):
        if counts[role]:
            share = sizes[role] / (sizes["total"] or 1)
            rows.append([role, f"{counts[role]:,}", f"{sizes[role]:,}", f"{share:.1%}"])
    return _Table(["role", "parameters", "size", "share"], rows)
