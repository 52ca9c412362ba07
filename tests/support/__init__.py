"""Data, oracles and assertions that tests and benchmarks share."""
