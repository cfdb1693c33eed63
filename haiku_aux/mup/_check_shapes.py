"""Refuses a wide model that muP cannot scale, as far as the parameters' shapes show that."""

import math

from haiku_aux._errors import listing
from haiku_aux._info.axes import has_fan_axes
from haiku_aux._info.record import ROLES_WITH_FANS
from haiku_aux._info.unknown_roles import explain_unknown_roles
from haiku_aux.mup._growth import Pair
from haiku_aux.mup._markers import Marker, ambiguous, base_size, markers_of


def check_shapes(pairs: list[Pair], base_markers: tuple[Marker, ...], readouts: set[str]) -> None:
    """The pairs come in creation order. `readouts` holds the paths that the user declared."""
    _check_same_model(pairs, base_markers)
    grown = [pair for pair in pairs if pair.grows]
    _check_roles(grown)
    _check_fan_ins(pairs)
    _check_readouts(pairs, readouts)


def _check_same_model(pairs: list[Pair], base_markers: tuple[Marker, ...]) -> None:
    def fits(pair: Pair) -> bool:
        base, wide = pair
        if (len(base.shape), base.stack_shape) != (len(wide.shape), wide.stack_shape):
            return False
        if base.source == wide.source == "rule" and base.fan_in_axes != wide.fan_in_axes:
            return False
        base_places, wide_places = ([m.place for m in markers_of([info])] for info in pair)
        return base_places == wide_places and (base.role != "embedding" or pair.growth.fan_in == 1)

    odd = [f"{p.base.path} ({p.base.shape} against {p.wide.shape})" for p in pairs if not fits(p)]
    if odd:
        raise ValueError(
            f"`base` does not match the model at {listing(odd)}. They must differ in width alone, "
            "not in depth, vocabulary, length or code."
        )
    for base, wide in pairs:
        for old, new in zip(markers_of([base]), markers_of([wide])):
            if base_size(new, base_markers) != old.size:
                raise ambiguous(new)


def _check_roles(grown: list[Pair]) -> None:
    def growing_axes(pair: Pair) -> int:
        return sum(old != new for old, new in zip(pair.base.shape, pair.wide.shape))

    def is_vector(pair: Pair) -> bool:
        """Gains, gates and tokens are all scaled alike, so it is enough that it is no weight."""
        return "weight" in pair.base.ruled_out and growing_axes(pair) == 1

    unknown = [pair.base for pair in grown if pair.base.role == "unknown" and not is_vector(pair)]
    if unknown:
        raise ValueError(
            f"muP must know the role, in `base`, of what grows. {explain_unknown_roles(unknown)}"
        )
    without_axes = [
        pair.base.path
        for pair in grown
        if (pair.base.role in ROLES_WITH_FANS or growing_axes(pair) > 1)
        and pair.base.role not in ("bias", "norm")
        and not has_fan_axes(pair.base)
    ]
    if without_axes:
        raise ValueError(
            f"muP needs the fan axes of {listing(without_axes)}. Set `role`, `fan_in_axes` and "
            "`fan_out_axes` in `base` with `hka.retag`."
        )


def _output_ratios(pair: Pair) -> set[float]:
    """The growths that an input can have because it is this parameter's output."""
    if pair.base.role in ("bias", "norm"):  # They only follow the size of what they are given.
        return set()
    outputs = [axis for axis in range(len(pair.base.shape)) if axis not in pair.base.fan_in_axes]
    ratios = {pair.growth.fan_out, *[pair.ratio([axis]) for axis in outputs]}
    for old, new in zip(markers_of([pair.base]), markers_of([pair.wide])):
        ratios |= {new.size / old.size, new.heads / old.heads if old.heads else 1.0}
    return ratios


def _check_fan_ins(pairs: list[Pair]) -> None:
    """An input that grows only in part would need another scale for each part."""

    def is_among(ratio: float, ratios: set[float]) -> bool:
        return ratio == 1 or any(math.isclose(ratio, other) for other in ratios)

    everywhere = {ratio for pair in pairs for ratio in _output_ratios(pair)}
    earlier: set[float] = set()
    for pair in pairs:
        if pair.row_blocks:
            (_, of_input), (_, of_state) = pair.row_blocks
            is_explained = is_among(of_input, earlier) and (of_state != 1 or of_input == 1)
        else:
            is_explained = all(is_among(pair.ratio([a]), everywhere) for a in pair.base.fan_in_axes)
        if not is_explained:
            raise ValueError(
                f"The input of {pair.base.path!r} grows {pair.growth.fan_in:.4g} times, from shape "
                f"{pair.base.shape} to {pair.wide.shape}, and no layer's output explains that. If "
                "it joins a wide activation with one of fixed size, give each its own layer and "
                "add their results. If it is the model's input, describe `base` on an input of "
                "the same size."
            )
        earlier |= _output_ratios(pair)


def _check_readouts(pairs: list[Pair], readouts: set[str]) -> None:
    matrices = [pair for pair in pairs if pair.base.role in ROLES_WITH_FANS and pair.grows]
    too_wide = [
        p.base.path for p in matrices if p.base.path in readouts and not p.growth.is_narrowing
    ]
    if too_wide:
        raise ValueError(
            f"`readout` selects {listing(too_wide)}, whose output grows with the width. Select "
            "only the output layer. For a tied readout, write `hka.mup.readout(h) @ embeddings.T`."
        )
    weights = [pair for pair in pairs if pair.base.role == "weight"]
    if weights and weights[-1].growth.is_narrowing and weights[-1].base.path not in readouts:
        path = weights[-1].base.path
        raise ValueError(
            f"The last layer, {path!r}, has a wide input and a fixed output, but is not declared "
            f"the readout. Pass `readout=hka.where(path={path!r})`."
        )
