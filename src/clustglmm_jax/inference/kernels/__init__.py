"""The Markov kernels of one sweep."""
