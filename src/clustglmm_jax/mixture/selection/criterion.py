"""The criterion that selects the number of clusters.

The evidence alone suffices if the model is correct. Under any misspecification it keeps rising
with more clusters (Cai, Campbell and Broderick 2021), so ICL (Biernacki, Celeux and Govaert 2000)
also penalizes the label entropy. ICL alone misses a small cluster beside a large one. So the
penalty is waived for the number at which the evidence has a clear peak, if its clusters are well
resolved. Neighboring clusters must be bimodal: by any amount there, and by a margin elsewhere.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from clustglmm_jax.posterior.convergence import MIN_CLUSTER_SIZE

_MARGIN = 2.0  # in log evidence, by which more clusters must improve on fewer
_MIN_RESOLUTION = 0.6


class Candidate(NamedTuple):
    """The best partition for one number of clusters."""

    sizes: Sequence[int]  # descending
    log_evidence: float
    label_entropy: float  # summed over subjects
    bimodality: float  # the minimum over neighboring pairs; see `NeighborStatistics`
    resolution: float  # likewise
    is_replicated: bool  # another search reached about the same evidence


def tabulate_candidates(candidates: Sequence[Candidate]) -> pd.DataFrame:
    """Return the table of `Fit.selection`, for `candidates` by ascending cluster count."""
    table = pd.DataFrame(candidates, pd.Index([len(x.sizes) for x in candidates], name="clusters"))
    log_evidence, smallest_size = table["log_evidence"], table["sizes"].map(min)
    is_close_to_peak = log_evidence >= log_evidence.max() - _MARGIN
    is_waived = (
        is_close_to_peak
        & (is_close_to_peak.sum() == 1)
        & (table["resolution"] >= _MIN_RESOLUTION)
        & (table["bimodality"] >= 0)
    )
    criterion = table["label_entropy"].where(~is_waived, 0) - log_evidence
    is_bimodal = is_waived | (table["bimodality"] >= _MARGIN)
    is_eligible = (table.index == 1) | (is_bimodal & (smallest_size >= MIN_CLUSTER_SIZE))
    is_close = is_eligible & (criterion <= criterion[is_eligible].min() + _MARGIN)
    max_entropy = table["sizes"].map(sum) * np.log(np.maximum(table.index, 2))
    return pd.DataFrame(
        {
            "criterion": criterion - criterion.min(),
            "log_evidence": log_evidence - log_evidence.iloc[0],
            "entropy": 1 - table["label_entropy"] / max_entropy,
            "bimodality": table["bimodality"],
            "smallest_size": smallest_size,
            "eligible": is_eligible,
            "converged": table["is_replicated"],
            "chosen": table.index == is_close.idxmax(),
        }
    )
