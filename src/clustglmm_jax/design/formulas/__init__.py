"""Parse and evaluate model formulas."""
