"""Sampling a policy: the trajectory record, the built-in sampler and vLLM."""
