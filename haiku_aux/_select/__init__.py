"""Choosing parameters by their aux."""
