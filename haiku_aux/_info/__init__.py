"""The standard record of a parameter, and choosing parameters by it."""
