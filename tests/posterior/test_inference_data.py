"""The groups that ArviZ gets from `Fit.to_inference_data`."""

import numpy as np
import pytest
from scipy import stats

from tests.support import panel
from tests.support.known import build_fit_at_parameters


@pytest.fixture(scope="module")
def data():
    data = panel.simulate_data()[0]
    data.loc[data["id"] == 3, ["level", "count", "flag"]] = np.nan
    return data.assign(count=data["count"].mask(data.index % 7 == 0))


@pytest.fixture(scope="module")
def fit(data):
    return build_fit_at_parameters(
        panel.build_model(max_clusters=None, clusters=2), data, panel.TRUTH
    )


def test_replicates_have_the_moments_of_the_model_at_the_observed_rows(fit, data):
    idata = fit.to_inference_data(log_likelihood=False, thin=20)
    observed, replicated = idata["observed_data"], idata["posterior_predictive"]
    assert observed["count"].to_series().to_dict() == data["count"].dropna().to_dict()
    assert replicated["draw"].equals(idata["posterior"]["draw"])
    time = data["time"][observed["level_row"].to_numpy()].to_numpy()
    expected = panel.TRUTH["weights"] @ (panel.TRUTH["beta_level"] @ time ** np.c_[:3])
    residuals = (replicated["level"] - expected).stack(sample=["chain", "draw"])
    assert stats.ttest_1samp(residuals[time == 4].mean("level_row"), 0).pvalue > 1e-4
    # The clusters' means at time 0 differ by 3, and the effect and the residual add 1.5.
    variances = (residuals[time == 0] ** 2).mean("level_row")
    assert stats.ttest_1samp(variances, 0.6 * 0.4 * 9 + 1.5).pvalue > 1e-4


def test_log_likelihood_leaves_out_unobserved_subjects(fit):
    idata = fit.to_inference_data(posterior_predictive=False, thin=500)
    expected = fit.log_likelihood(thin=500, precise=False).drop_sel(subject=3)
    np.testing.assert_allclose(idata["log_likelihood"]["subjects"], expected, atol=1e-3)
    with pytest.raises(KeyError):
        idata["posterior_predictive"]


def test_an_outcome_with_the_name_of_a_dimension_is_refused(data):
    model = panel.build_model(level="draw", max_clusters=None, clusters=2)
    params = {name.replace("level", "draw"): value for name, value in panel.TRUTH.items()}
    fit = build_fit_at_parameters(model, data.rename(columns={"level": "draw"}), params)
    with pytest.raises(ValueError, match="outcome 'draw' has the name of a dimension"):
        fit.to_inference_data()


@pytest.mark.parametrize("options", [{"thin": 0}, {"seed": -1}, {"log_likelihood": "no"}])
def test_bad_arguments_are_named(fit, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fit.to_inference_data(**options)
