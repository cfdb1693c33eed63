"""Optax transformations that treat each parameter by its aux."""

from haiku_aux.optim._freeze import freeze
from haiku_aux.optim._layerwise import layerwise_decay
from haiku_aux.optim._muon import muon
from haiku_aux.optim._per_parameter import per_parameter
from haiku_aux.optim._scale_by import scale_by

__all__ = ["freeze", "layerwise_decay", "muon", "per_parameter", "scale_by"]
