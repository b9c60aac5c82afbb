"""Adapters for other trainers. Each module is imported by name, so none needs the libraries of another."""
