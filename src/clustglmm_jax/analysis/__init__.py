"""Functions of an identified posterior: checks, quality, membership and distal outcomes."""
