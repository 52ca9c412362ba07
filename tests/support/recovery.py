"""Compare a fit's clusters with the true ones."""

import pandas as pd
from scipy.optimize import linear_sum_assignment


def match_clusters(fit, truth):
    """Return the fitted cluster that matches each true group, in the groups' order."""
    table = pd.crosstab(truth, fit.assignments["cluster"])
    return table.columns[linear_sum_assignment(table, maximize=True)[1]].tolist()


def count_misclassified(fit, truth):
    table = pd.crosstab(truth, fit.assignments["cluster"]).to_numpy()
    return len(truth) - table[linear_sum_assignment(table, maximize=True)].sum()


def has_calibrated_certainty(fit, truth):
    """Return whether `certainty` implies under 10% errors, and at most 3 SDs more occur."""
    expected = (1 - fit.assignments["certainty"]).sum()
    return (
        expected < 0.1 * len(truth)
        and count_misclassified(fit, truth) <= expected + 3 * expected**0.5
    )


def get_confident_assignments(fit):
    return fit.assignments.query("certainty > 0.99")["cluster"]
