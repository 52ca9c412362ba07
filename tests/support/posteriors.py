"""Compare two posteriors within Monte Carlo error."""

import numpy as np
import pandas as pd
from scipy import stats

_FALSE_ALARM_RATE = 1e-3  # for all means together, and again for all SDs and bounds together
_TAIL_PROBABILITY = 0.025
# Bounds P(beyond q) / density(q), in units of |q − mean|, at the 97.5% quantile q. It is 0.22 for
# a normal, 0.37 for an exponential, 0.56 for a log-normal(0, 1) and 0.59 for a Pareto(3).
_MAX_INVERSE_HAZARD = 0.6
_BASE_KURTOSIS = 9  # of an exponential or a Student t(5)


def assert_same_posterior(first, second):
    """Assert that two summary tables at level 0.95 agree in mean, SD and both interval bounds.

    The nominal family-wise false-alarm rate is 2e-3, by Bonferroni's bound on asymptotic z-tests.
    That allows for skewed and heavy-tailed posteriors, but not for an interval bound that lies in
    a gap between two modes. An SD ratio of 1.5 is detected from an ESS of about 500.
    """
    assert min(first["ess_bulk"].min(), second["ess_bulk"].min()) > 50
    (first_values, first_variances), (second_values, second_variances) = (
        _estimate_statistics(table) for table in (first, second)
    )
    z_scores = (first_values - second_values) / np.sqrt(first_variances + second_variances)
    failures = {}
    for columns in (["mean"], ["log_sd", "lower", "upper"]):
        family = z_scores[columns].unstack()
        threshold = stats.norm.isf(_FALSE_ALARM_RATE / 2 / len(family))
        failures |= family[~(abs(family) < threshold)].to_dict()
    assert not failures, f"z-scores beyond Monte Carlo error: {failures}"


def _estimate_statistics(table):
    """Return each row's mean, log SD and bounds, and their Monte Carlo variances."""
    p, sd = _TAIL_PROBABILITY, table["sd"]
    distances = abs(table[["lower", "upper"]].sub(table["mean"], axis=0))
    # Var(quantile) = p (1 − p) / (ESS density²).
    bound_variances = ((1 - p) / p * (_MAX_INVERSE_HAZARD * distances) ** 2).div(
        table["ess_tail"], axis=0
    )
    # Var(log SD) = (kurtosis − 1) / (4 ESS). The mass beyond a distant bound adds kurtosis.
    kurtosis = _BASE_KURTOSIS + p * (distances**4).sum(axis=1) / sd**4
    log_sd_variance = (kurtosis - 1) / (4 * np.minimum(table["ess_bulk"], table["ess_tail"]))
    # SD in excess of what the interval implies may come from a single extreme draw, so that excess
    # counts as two standard errors.
    implied_sd = (table["upper"] - table["lower"]) / (2 * stats.norm.isf(p))
    log_sd_variance += (np.log(sd / implied_sd).clip(lower=0) / 2) ** 2
    variances = pd.DataFrame({"mean": sd**2 / table["ess_bulk"], "log_sd": log_sd_variance})
    values = table[["mean", "lower", "upper"]].assign(log_sd=np.log(sd))
    return values, variances.join(bound_variances)
