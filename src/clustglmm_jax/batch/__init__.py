"""Many data sets under one model."""
