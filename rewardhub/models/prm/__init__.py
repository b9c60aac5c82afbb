"""The process reward model: its input format, prefix packing and checkpoint."""
