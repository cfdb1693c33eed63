"""Maximal update parametrization (Yang et al., Tensor Programs V), with no edit to the model."""

from haiku_aux.mup._coord_check import coord_check
from haiku_aux.mup._fold import fold
from haiku_aux.mup._markers import query, readout
from haiku_aux.mup._model import wrap
from haiku_aux.mup._optimizers import adam, adamw, sgd

__all__ = ["adam", "adamw", "coord_check", "fold", "query", "readout", "sgd", "wrap"]
