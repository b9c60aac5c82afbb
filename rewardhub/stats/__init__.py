"""Intervals and tests, over problems and over seeds."""
