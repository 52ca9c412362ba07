"""Utilities on JAX that know no model: linear algebra, variates, precision and devices."""
