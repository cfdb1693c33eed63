"""Carries any value from the creation of a parameter to a tree. Knows nothing of `Info`."""
