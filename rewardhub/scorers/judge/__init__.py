"""The `judge` scorer: an LLM solves the problem, then finds each rollout's first mistake (Cliff's two stages)."""
