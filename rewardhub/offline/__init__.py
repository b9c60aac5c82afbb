"""Jobs that train nothing: `score`, `advantages`, `compare`, `rerank` and `doctor`."""
