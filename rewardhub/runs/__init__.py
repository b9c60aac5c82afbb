"""The folders that training writes, and resuming from them."""
