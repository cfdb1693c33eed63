"""Boxes, static data and two-level trees. Nothing here knows of Haiku's hooks."""
