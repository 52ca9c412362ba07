"""Rank-normalized R-hat and effective sample sizes (Vehtari et al., 2021) of many scalars.

They equal ArviZ's, which loops over scalars and lags in Python.
"""

import numpy as np
from jaxtyping import Float
from scipy import fft, special

ScalarDraws = Float[np.ndarray, "scalar chain draw"]
Values = Float[np.ndarray, " scalar"]


def compute_bulk_ess_and_r_hat(draws: ScalarDraws) -> tuple[Values, Values]:
    split = _split_chains(draws)
    bulk = _compute_normal_scores(split)
    folded = _compute_normal_scores(abs(split - np.median(split, axis=(1, 2), keepdims=True)))
    return _compute_ess(bulk), np.fmax(_compute_r_hat(bulk), _compute_r_hat(folded))


def compute_tail_ess(draws: ScalarDraws) -> Values:
    """Return the lesser ESS of the 5% and 95% quantiles."""
    quantiles = np.quantile(draws, [0.05, 0.95], axis=(1, 2), keepdims=True)
    return np.minimum(*(_compute_ess(_split_chains(1.0 * (draws <= x))) for x in quantiles))


def _split_chains(draws: ScalarDraws) -> ScalarDraws:
    half = draws.shape[2] // 2
    return np.concatenate([draws[..., :half], draws[..., -half:]], axis=1)


def _compute_normal_scores(draws: ScalarDraws) -> ScalarDraws:
    """Tied values share their mean rank. SciPy's `rankdata` takes three times as long."""
    flat = draws.reshape(len(draws), -1)
    size, order = flat.shape[1], np.argsort(flat)
    is_step = np.diff(np.take_along_axis(flat, order, 1), prepend=-np.inf) > 0
    starts = np.flatnonzero(is_step)
    lengths = np.diff(starts, append=flat.size)
    table = special.ndtri((np.arange(2 * size - 1) / 2 + 5 / 8) / (size + 1 / 4))  # by half ranks
    sorted_scores = table[2 * (starts % size) + lengths - 1].repeat(lengths).reshape(flat.shape)
    scores = np.empty_like(flat)
    np.put_along_axis(scores, order, sorted_scores, 1)
    return scores.reshape(draws.shape)


def _compute_r_hat(draws: ScalarDraws) -> Values:
    within, between = draws.var(2, ddof=1).mean(1), draws.mean(2).var(1, ddof=1)
    return np.sqrt(1 - 1 / draws.shape[2] + between / within)


def _compute_ess(draws: ScalarDraws) -> Values:
    """Sum the autocorrelations by Geyer's (1992) initial monotone sequence."""
    scalar_count, chain_count, draw_count = draws.shape
    means, length = draws.mean(2), fft.next_fast_len(2 * draw_count, real=True)
    power = (abs(fft.rfft(draws - means[..., None], length)) ** 2).mean(1)
    covariances = fft.irfft(power, length)[:, :draw_count] / draw_count
    within = covariances[:, :1] * draw_count / (draw_count - 1)
    total = covariances[:, :1] + means.var(1, ddof=1, keepdims=True)
    correlations = 1 - (within - covariances) / total
    correlations[:, 0] = 1

    pairs = correlations[:, : (draw_count - 1) // 2 * 2].reshape(scalar_count, -1, 2)
    sums, rows = pairs.sum(2), np.arange(scalar_count)
    is_used = np.logical_and.accumulate(sums[:, :-1] > 0, axis=1)
    last = is_used.sum(1)
    # The even lag of the first pair that is left out still counts once.
    remainder = np.where(sums[rows, last] >= 0, pairs[rows, last, 0], pairs[rows, last, 0].clip(0))
    tau = 2 * np.minimum.accumulate(sums[:, :-1], axis=1).sum(1, where=is_used) - 1 + remainder
    size = chain_count * draw_count
    return np.where(total[:, 0] > 0, size / np.maximum(tau, 1 / np.log10(size)), size)
