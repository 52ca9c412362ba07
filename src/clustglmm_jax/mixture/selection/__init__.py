"""The automatic choice of the number of clusters and of the within-cluster model."""
