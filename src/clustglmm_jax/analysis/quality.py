"""Measures of the classification quality of a fit."""

import numpy as np
import pandas as pd

from clustglmm_jax.posterior.identified import IdentifiedPosterior


def compute_quality_table(identified: IdentifiedPosterior) -> pd.DataFrame:
    """Return the measures of Nagin (2005, ch. 5), over the subjects with an observed outcome."""
    probabilities = identified.probabilities[identified.dataset.layout.observed]
    clusters = probabilities.columns
    groups = probabilities.groupby(probabilities.idxmax(axis=1).to_numpy())
    sizes, classification_table = (
        groups.size().reindex(clusters, fill_value=0),
        groups.mean().reindex(clusters),
    )
    weight, mean_probability = identified.draws.weights.mean((0, 1)), np.diag(classification_table)
    with np.errstate(divide="ignore", invalid="ignore"):
        odds = mean_probability / (1 - mean_probability) * (1 - weight) / weight
    columns = {
        "size": sizes,
        "share": sizes / sizes.sum(),
        "weight": weight,
        "mean_probability": mean_probability,
        "odds_correct": odds,
        "entropy": identified.partition.entropy,
    }
    return pd.DataFrame(columns).join(classification_table.add_prefix("probability_"))
