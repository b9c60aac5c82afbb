"""Sampling through a vLLM server, and keeping its weights those of the trainer."""
