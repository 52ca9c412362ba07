"""The mixture as a component of a larger NumPyro model."""
