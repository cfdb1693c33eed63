"""What one use of a parameter says about its role."""

from typing import NamedTuple

from haiku_aux._dataflow.graph import Node
from haiku_aux._dataflow.views import NO_AXES, Axes
from haiku_aux._info.record import KNOWN_ROLES


class Reading(NamedTuple):
    """The roles that a use allows. If it allows just one, the use is evidence for that."""

    roles: tuple[str, ...]
    fan_in: Axes = NO_AXES
    fan_out: Axes = NO_AXES
    doubt: str = ""  # Why it allows several, for the user.
    is_incidental: bool = False  # A parameter of any role may be used so too.
    layer: Node | None = None  # The product in which it is the kernel.

    @property
    def is_sure(self) -> bool:
        return len(self.roles) == 1


# Nothing excludes a norm or a bias by itself, since they can be written in too many ways.
FACTOR = Reading(("norm", "other"), doubt="it multiplies activations, as a gain or a gate does")
TERM = Reading(
    ("bias", "norm", "embedding", "other"), doubt="it is added, but not as a bias or a table is"
)
ACTIVATION = Reading(TERM.roles, doubt="it serves as an activation")


def anything(doubt: str) -> Reading:
    """The reading of a use that excludes nothing."""
    return Reading(KNOWN_ROLES, doubt=doubt)
