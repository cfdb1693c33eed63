"""A table of the parameters, for terminals and notebooks."""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from tabulate import tabulate

from haiku_aux._core.errors import blame
from haiku_aux._core.tree import Tree, check_same_paths, items, map_paths
from haiku_aux._info.record import ROLES, Info
from haiku_aux._info.select import Where, mask

_NUMERIC = ("fan in", "fan out", "size", "parameters", "share")
Table = tuple[list[str], list[list[str]]]


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """What `summary` returns. It prints as text, and shows as HTML in a notebook."""

    tables: list[Table]

    def _render(self, style: str) -> list[str]:
        return [
            tabulate(
                rows,
                headers,
                tablefmt=style,
                disable_numparse=True,
                colalign=["right" if h in _NUMERIC else "left" for h in headers],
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


def summary(aux: Tree, /, **columns: Callable[[Any], Any] | Tree) -> Summary:
    """A table of the parameters in creation order, with totals by role.

    Each keyword adds a column: a function of the aux value, such as a `where`, or a tree like
    `aux`, such as a mask. Stack axes are shown before an `x`.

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
    extra = [_column(aux, name, column) for name, column in columns.items()]
    keys = [(m, n) for m, bundle in aux.items() for n in bundle] if any(items(aux)) else []
    records = [value for _, value in items(aux) if isinstance(value, Info)]
    if len(records) == len(keys):
        keys.sort(key=lambda key: aux[key[0]][key[1]].order)

    fixed = ["path", "role", "shape", "fan in", "fan out", "size", "tags", "aux"]
    cells = [{"path": f"{m}/{n}", **_cells(aux[m][n])} for m, n in keys]
    used = [header for header in fixed if any(row.get(header) for row in cells)]
    rows = [
        [_text(row.get(header, "")) for header in used] + [_text(tree[m][n]) for tree in extra]
        for row, (m, n) in zip(cells, keys)
    ]
    return Summary([([*used, *columns], rows), _totals(records)])


def _column(aux: Tree, name: str, column: Callable[[Any], Any] | Tree) -> Tree:
    if isinstance(column, Where):
        return mask(aux, column)
    if isinstance(column, Mapping):
        check_same_paths(**{"aux": aux, f"the column {name}": column})
        return column
    if not callable(column):
        raise TypeError(f"The column {name!r} must be a function of aux, or a tree like aux.")

    def cell(path: str, value: Any) -> Any:
        with blame(path):
            return column(value)

    return map_paths(cell, aux)


def _cells(info: Any) -> dict[str, Any]:
    if not isinstance(info, Info):
        return {"aux": repr(info)}
    return {
        "role": f"{info.role} (from use)" if info.source == "use" else info.role,
        "shape": " x ".join(map(str, (*info.stack_shape, info.layer_shape))),
        "fan in": info.fan_in,
        "fan out": info.fan_out,
        "size": f"{info.size:,}",
        "tags": ", ".join(f"{key}={_text(value)}" for key, value in info.tags.items()),
    }


def _text(value: Any) -> str:
    text = "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else repr(" ".join(text.split()))[1:-1]


def _totals(records: list[Info]) -> Table:
    counts: collections.Counter[str] = collections.Counter()
    sizes: collections.Counter[str] = collections.Counter()
    for info in records:
        for role in (info.role, "total"):
            counts[role] += 1
            sizes[role] += info.size
    rows = [
        [
            role,
            f"{counts[role]:,}",
            f"{sizes[role]:,}",
            f"{sizes[role] / (sizes['total'] or 1):.1%}",
        ]
        for role in (*ROLES, "total")
        if counts[role]
    ]
    return ["role", "parameters", "size", "share"], rows
