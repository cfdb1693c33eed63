"""Weights on disk: our own file, and anyone else's."""
