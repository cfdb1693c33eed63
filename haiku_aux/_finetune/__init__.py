"""Training part of a model, or low-rank changes to it."""
