"""From raw draws to labeled results: relabeling, diagnostics, classification and prediction."""
