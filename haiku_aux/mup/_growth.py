"""Compares a wide model's parameters with the base model's, and refuses what muP cannot scale."""

import math
from typing import NamedTuple

from haiku_aux._core.errors import listing
from haiku_aux._info.record import Info
from haiku_aux._info.select import unknown_roles
from haiku_aux.mup._markers import ambiguous, base_size


class Growth(NamedTuple):
    """How much wider than in the base model a parameter's input and output are."""

    fan_in: float
    fan_out: float

    @property
    def hidden(self) -> bool:
        return self.fan_in != 1 and self.fan_out != 1

    @property
    def narrowing(self) -> bool:
        """Whether it maps the width to a fixed size, as a readout does."""
        return self.fan_in != 1 and self.fan_out == 1


def growth(base: Info, shape: tuple[int, ...]) -> Growth:
    """Every axis that is not an input counts as an output: a bias has only those."""

    def ratio(inputs: bool) -> float:
        axes = [axis for axis in range(len(shape)) if (axis in base.fan_in_axes) == inputs]
        wide, narrow = (math.prod(s[axis] for axis in axes) for s in (shape, base.shape))
        return 1.0 if wide == narrow else wide / narrow

    return Growth(ratio(True), ratio(False))


def check(pairs: list[tuple[Info, Info]], readouts: set[str]) -> None:
    """Raises unless muP can scale each `(base, wide)` pair. They come in creation order."""
    _check_match(pairs)
    grown = [
        (base, growth(base, wide.shape), wide) for base, wide in pairs if base.shape != wide.shape
    ]
    if unknown := [base.path for base, _, _ in grown if base.role == "unknown"]:
        raise ValueError(
            f"muP must know the role, in `base`, of what grows. {unknown_roles(unknown)}"
        )
    if axisless := [base.path for base, _, wide in grown if _needs_axes(base, wide)]:
        raise ValueError(
            f"muP needs the fan axes of {listing(axisless)}. Set `role`, `fan_in_axes` and "
            "`fan_out_axes` in `base` with `hka.retag`."
        )
    matrices = [(base, g) for base, g, _ in grown if base.role in ("weight", "embedding")]
    if wrong := [base.path for base, g in matrices if base.path in readouts and not g.narrowing]:
        raise ValueError(
            f"`readout` selects {listing(wrong)}, whose output grows with the width. Select only "
            "the output layer. For a tied readout, write `hka.mup.readout(h) @ embeddings.T`."
        )
    _check_readout([base for base, _ in pairs], {base.path: g for base, g in matrices}, readouts)


def _needs_axes(base: Info, wide: Info) -> bool:
    growing = sum(a != b for a, b in zip(base.shape, wide.shape))
    matrix = base.role in ("weight", "embedding") or (base.role == "other" and growing > 1)
    return matrix and not base.fan_in_axes


def _check_match(pairs: list[tuple[Info, Info]]) -> None:
    def fits(base: Info, wide: Info) -> bool:
        if (len(base.shape), base.stack_shape) != (len(wide.shape), wide.stack_shape):
            return False
        if base.source == wide.source == "rule" and base.fan_in_axes != wide.fan_in_axes:
            return False
        if [mark[:2] for mark in base.marks] != [mark[:2] for mark in wide.marks]:
            return False
        return base.role != "embedding" or growth(base, wide.shape).fan_in == 1

    if odd := [f"{b.path} ({b.shape} against {w.shape})" for b, w in pairs if not fits(b, w)]:
        raise ValueError(
            f"`base` does not match the model at {listing(odd)}. They must differ in width alone, "
            "not in depth, vocabulary or code."
        )
    marks = tuple(dict.fromkeys(mark for base, _ in pairs for mark in base.marks))
    for base, wide in pairs:
        for old, new in zip(base.marks, wide.marks):
            if base_size(new, marks) != old.size:
                raise ambiguous(new)


def _check_readout(records: list[Info], grown: dict[str, Growth], readouts: set[str]) -> None:
    narrowing = {path for path, g in grown.items() if g.narrowing}
    marked = [i for i, info in enumerate(records) if any(m.kind == "readout" for m in info.marks)]
    for info in (info for i in marked for info in records[i + 1 : i + 2] if info.path in narrowing):
        raise ValueError(
            f"{info.path!r} follows `mup.readout`, and would be divided by the width twice. The "
            "marker is for tied readouts: drop it, or call this layer before it."
        )
    last = [info.path for info in records if info.role == "weight"][-1:]
    if last and last[0] in narrowing - readouts:
        raise ValueError(
            f"The last layer, {last[0]!r}, has a wide input and a fixed output, but is not "
            f"declared the readout. Pass `readout=hka.where(path={last[0]!r})`."
        )
    tables = [info.path for info in records if info.role == "embedding" and info.path in grown]
    if tables and not (readouts or marked):
        raise ValueError(
            f"The model has no readout, so {listing(tables)} may be tied to it. If so, write "
            "`hka.mup.readout(h) @ embeddings.T`; if not, pass `readout=`."
        )
