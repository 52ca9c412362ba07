"""From DataFrames to checked arrays: formulas, levels, scaling and row layout."""
