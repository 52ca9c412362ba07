"""Identification and convergence reports, on real runs with modified draws."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import xarray as xr

import clustglmm_jax as cg
from clustglmm_jax.mixture import sampling
from clustglmm_jax.posterior.identified import IdentifiedPosterior
from tests.support import panel


def reidentify_modified_fit(fit, modify_records):
    """Identify `fit` again, after `modify_records` has edited a copy of its records in place."""
    run = fit.identified.run
    records = jax.tree.map(np.array, run.records)
    modify_records(records, np.argsort(-records.sizes.mean(1)))
    return cg.Fit(
        fit.model,
        IdentifiedPosterior.identify_clusters(
            fit.identified.dataset, run._replace(records=records)
        ),
    )


def list_component_arrays(records):
    parameters = records.parameters
    return [records.sizes, parameters.log_weights, parameters.coefficients, parameters.precision]


def test_posterior_is_invariant_to_label_switching(panel_fit):
    def permute_components(records, _):
        order = np.random.default_rng(0).random(records.sizes.shape).argsort(2)
        for x in list_component_arrays(records):
            x[:] = np.take_along_axis(x, order.reshape(*order.shape, *[1] * (x.ndim - 3)), 2)

    xr.testing.assert_allclose(
        reidentify_modified_fit(panel_fit, permute_components).posterior, panel_fit.posterior
    )


def test_a_chain_with_another_number_of_clusters_is_reported(panel_fit):
    def fill_spare_component(records, components_by_size):
        records.sizes[2, :, components_by_size[2, -1]] = 1

    fit = reidentify_modified_fit(panel_fit, fill_spare_component)
    assert not fit.converged
    assert "disagree on the number of clusters: [2, 2, 3, 2]" in fit.problems[0]
    assert list(fit.posterior["chain"]) == [0, 1, 3]


def test_a_chain_in_another_mode_is_not_averaged(panel_fit):
    def shift_coefficient(records, components_by_size):
        records.parameters.coefficients[1, :, components_by_size[1, 0], 0] += 1
        records.approximate_log_likelihood[1] -= 10

    fit = reidentify_modified_fit(panel_fit, shift_coefficient)
    assert "Chains [1] found other clusters" in fit.problems[0]
    assert fit.chains.loc[1, "status"] == "other mode"
    assert list(fit.posterior["chain"]) == [0, 2, 3]
    with pytest.warns(cg.ConvergenceWarning, match="One chain"):
        assert list(fit.identify(chains=[1]).posterior["chain"]) == [1]


def test_indistinguishable_clusters_are_reported(panel_fit):
    def randomize_coefficients(records, _):
        rng, parameters = np.random.default_rng(0), records.parameters
        parameters.coefficients[:] = rng.normal(size=parameters.coefficients.shape)
        parameters.precision[:] = 1

    fit = reidentify_modified_fit(panel_fit, randomize_coefficients)
    assert any(
        "cannot be told apart" in problem and "clusters=1" in problem for problem in fit.problems
    )


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_draw_is_reported_and_excluded(panel_fit, value):
    def insert_value(records, _):
        records.parameters.random_precision[3, 17, 0, 0, 0] = value

    fit = reidentify_modified_fit(panel_fit, insert_value)
    assert "Chains [3] have draws that are not finite" in fit.problems[0]
    assert all(np.isfinite(x).all() for x in fit.posterior.values())


def test_suggested_draw_count_makes_short_run_converge():
    with pytest.warns(cg.ConvergenceWarning, match="too short") as caught:
        fit = panel.build_model().fit(panel.simulate_data()[0], draws=150, progress=False)
    assert fit.raw.sizes["draw"] == 150
    assert not fit.converged
    extra_draw_count = int(str(caught[0].message).split("fit.resume(")[1].split(")")[0])
    assert fit.resume(extra_draw_count, progress=False).converged


def test_default_run_continues_until_convergence_or_max_draws(monkeypatch):
    monkeypatch.setattr(sampling, "INITIAL_DRAW_COUNT", 40)
    assert panel.build_model().fit(panel.simulate_data()[0], progress=False).converged
    monkeypatch.setattr(sampling, "MAX_DRAW_COUNT", 100)
    with pytest.warns(cg.ConvergenceWarning, match="too short"):
        assert (
            panel.build_model().fit(panel.simulate_data()[0], progress=False).raw.sizes["draw"]
            == 100
        )


def test_multimodal_long_run_gets_no_resume_advice(panel_fit):
    def shift_coefficient(records, components_by_size):
        coefficients = records.parameters.coefficients[1, :, components_by_size[1, 0], 0]
        coefficients += 2 * coefficients.std()

    run = panel_fit.identified.run
    long_posterior = replace(
        panel_fit.identified, run=run._replace(settings=run.settings._replace(thin=10))
    )
    (problem,) = reidentify_modified_fit(
        cg.Fit(panel_fit.model, long_posterior), shift_coefficient
    ).problems
    assert "several modes" in problem
