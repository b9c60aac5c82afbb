"""Reward sources, which give each token of a trajectory its advantage."""
