"""The netCDF container, the schema of each format version, and migrations."""
