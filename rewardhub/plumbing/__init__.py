"""Configs, output files and plug-ins: what any program needs."""
