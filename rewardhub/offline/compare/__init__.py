"""Scorers side by side on labelled rollouts."""
