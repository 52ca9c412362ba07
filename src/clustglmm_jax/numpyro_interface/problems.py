"""Failures of a NumPyro run that R-hat and the ESS cannot show, as messages for `Fit.problems`."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int
from scipy.optimize import linear_sum_assignment

from clustglmm_jax.numpyro_interface.starts import match_components
from clustglmm_jax.posterior.identified import IdentifiedPosterior

LabelDraws = Int[np.ndarray, "chain draw subject"]

_MAX_QUADRATURE_SD = 0.2  # of the log-likelihood's error; it bounds the bias in posterior SDs
_MAX_ORDER_GAIN = 10.0  # in log-density


def report_missed_modes(
    modes: Sequence[IdentifiedPosterior], labels: LabelDraws, started_modes: set[int]
) -> list[str]:
    """Report the pilot's modes that are neither in `started_modes` nor nearest to any chain."""
    nearest = {
        np.argmin([match_components(mode, chain_labels)[1] for mode in modes])
        for chain_labels in labels
    }
    missed = [mode for index, mode in enumerate(modes) if index not in started_modes | nearest]
    if not (chains := sorted(int(chain) for mode in missed for chain in mode.selection.chains)):
        return []
    return [
        f"No chain began or stayed in the mode of the pilot's chains {chains}. See it with "
        f"mixture.pilot.identify(chains={chains[:1]}). Run more chains, or choose one mode with "
        "to_numpyro(init=)."
    ]


def report_better_order(
    pilot: IdentifiedPosterior,
    labels: LabelDraws,
    scores: Float[np.ndarray, "chain draw label cluster"],
) -> list[str]:
    """Report an order of the labels that the links favor over a chain's current order."""
    for chain_labels, mean_scores in (
        zip(labels, scores.mean(1), strict=True) if scores.size else ()
    ):
        current = match_components(pilot, chain_labels)[0]
        best = linear_sum_assignment(mean_scores, maximize=True)
        gain = mean_scores[best].sum() - mean_scores[current, np.arange(len(mean_scores))].sum()
        if gain > _MAX_ORDER_GAIN:
            return [
                f"The logits and factor have a log-density that is higher by about {gain:.0f} with "
                "the clusters in another order, which the chains did not reach. Run the model with "
                f"mixture.relabel({(best[1] + 1).tolist()})."
            ]
    return []


def report_quadrature_error(errors: Float[np.ndarray, "chain draw"]) -> list[str]:
    """Report an error that varies over the draws. A constant one leaves the posterior as it is."""
    if errors.std() <= _MAX_QUADRATURE_SD:
        return []
    return [
        f"The quadrature error of the log-likelihood has an SD of {errors.std():.2f} over the "
        "draws. Raise nodes= in marginal(), or use sample(), which needs no quadrature."
    ]
