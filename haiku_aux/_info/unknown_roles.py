"""Tells the user which roles are unknown, why, and how to settle them."""

import glob

from haiku_aux._errors import listing
from haiku_aux._info.marks import mark_data
from haiku_aux._info.record import Info

WHY_UNKNOWN = "why_unknown"  # The mark in which `infer_from_use` says what stopped it.


def explain_unknown_roles(infos: list[Info]) -> str:
    """Some sentences for an error message. The largest parameters come first."""
    infos = sorted(infos, key=lambda info: -info.size)
    reasons = [mark_data(info, WHY_UNKNOWN) for info in infos]
    entries = [
        f"{info.path} ({reason[0]})" if reason else info.path
        for info, reason in zip(infos, reasons)
    ]
    retag = f"`aux = hka.retag(aux, hka.where(path={glob.escape(infos[0].path)!r}), role=...)`"
    if all(reasons):
        advice = f"State each role, as in {retag}"
    else:
        advice = (
            "Let `aux = hka.infer_from_use(aux, model, *args)` read them from the model, or "
            f"state each, as in {retag}"
        )
    return (
        f"The role is unknown for {listing(entries)}, with "
        f"{sum(info.size for info in infos):,} elements in all. {advice}. A weight or an "
        "embedding also needs `fan_in_axes` and `fan_out_axes`."
    )
