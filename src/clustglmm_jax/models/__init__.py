"""Pure JAX log-densities."""
