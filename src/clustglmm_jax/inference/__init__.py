"""Samplers, optimisers and integrators for the log-densities in `models`."""
