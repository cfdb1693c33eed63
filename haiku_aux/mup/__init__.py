"""Maximal update parametrization (Yang et al., Tensor Programs V), with no edit to the model."""

from haiku_aux.mup._check import coord_check
from haiku_aux.mup._markers import query, readout
from haiku_aux.mup._optimizers import adam, adamw, sgd
from haiku_aux.mup._wrap import wrap

__all__ = ["adam", "adamw", "coord_check", "query", "readout", "sgd", "wrap"]
