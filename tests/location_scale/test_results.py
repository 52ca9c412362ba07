"""The results of a location-scale fit, against the pure algebra and SciPy."""

import copy
import pickle
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import clustglmm_jax as cg
from clustglmm_jax.batch import hosts
from clustglmm_jax.posterior.diagnostics import import_arviz
from tests.support.location_scale_data import (
    assert_close,
    compute_multivariate_t_log_density,
    create_decay_model,
    simulate_decays,
    simulate_lines,
)

MODEL = cg.LocationScale("y ~ x", subject="id")
DATA = simulate_lines(0, [8] * 24)[0]
DECAY_MODEL, DECAY_DATA = create_decay_model(), simulate_decays(0)[0]
TAILS = {"lower": 0.025, "upper": 0.975}


@pytest.fixture(scope="module")
def fit():
    return MODEL.fit(DATA)


@pytest.fixture(scope="module")
def extended_fit():
    return DECAY_MODEL.fit(DECAY_DATA)


def get_hyperparameter_draws(fit):
    return cg.mnix.Hyperparameters(
        *(fit.posterior[name][0] for name in ("lam", "omega", "nu", "tau"))
    )


def compute_subject_posterior(fit, subject):
    rows = DATA[DATA["id"] == subject]
    statistics = cg.mnix.sufficient_statistics(rows["y"], np.c_[np.ones(8), rows["x"]])
    return cg.mnix.update(get_hyperparameter_draws(fit), statistics)


def assert_interval(row, mixture):
    """The limits must cut off 2.5% of a mixture over 2000 draws, to 4 standard errors."""
    for limit, tail in TAILS.items():
        assert abs(mixture.cdf(row[limit]).mean() - tail) < 4 * np.sqrt(0.025 * 0.975 / 2000)


def test_posterior_is_labeled_and_float64(fit):
    assert list(fit.posterior) == list(fit.mode) == ["lam", "omega", "nu", "tau"]
    assert fit.posterior["omega"].dims == ("chain", "draw", "term", "term_other")
    assert list(fit.posterior["term"]) == ["Intercept", "x"]
    assert {variable.dtype for variable in fit.posterior.values()} == {np.dtype("float64")}
    means = import_arviz().summary(fit.idata, kind="stats", round_to="none")["mean"]
    assert_close(means, fit.summary()["mean"], 1e-12)


def test_subjects_follow_their_conjugate_posteriors(fit):
    table, (lam, omega, nu, tau) = fit.subjects().loc[5], compute_subject_posterior(fit, 5)
    assert_close(table["mean"][:2], lam.mean(axis=0), 1e-10)
    scale = np.sqrt(tau * np.linalg.inv(omega)[:, 1, 1])
    assert_interval(table.loc["x"], stats.t(nu, lam[:, 1], scale))
    assert_interval(table.loc["sigma"] ** 2, stats.invgamma(nu / 2, scale=nu * tau / 2))


def test_subject_draws_do_not_depend_on_other_requested_ids(fit):
    subset, all_draws = fit.subject_draws([7, 2]), fit.subject_draws()
    assert subset["beta"].dims == ("chain", "draw", "subject", "term")
    assert subset.equals(all_draws.sel(subject=[7, 2]))
    assert fit.subjects(7).loc[(7, "sigma"), "mean"] == pytest.approx(
        subset["sigma"][..., 0].mean()
    )


@pytest.mark.parametrize("kind", ["mean", "observation"])
def test_predictions_are_mixtures_of_t_for_known_and_new_subjects(fit, kind):
    table = fit.predict(pd.DataFrame({"id": [99, 5], "x": 2.0}), kind=kind)
    assert list(table["known"]) == [False, True]
    for (_, row), hyper in zip(
        table.iterrows(),
        [get_hyperparameter_draws(fit), compute_subject_posterior(fit, 5)],
        strict=True,
    ):
        df, loc, scale = cg.mnix.predictive(hyper, [1, 2])
        scale = np.sqrt(scale**2 - (kind == "mean") * np.asarray(hyper.tau))
        assert row["estimate"] == pytest.approx(loc.mean())
        assert_interval(row, stats.t(df, loc, scale))
    assert fit.predict(pd.DataFrame({"x": [2.0]}), kind=kind).equals(table[:1])


def test_given_rows_condition_a_new_subject(fit):
    given = DATA[DATA["id"] == 5].assign(id="new")
    row = fit.predict(pd.DataFrame({"id": ["new"], "x": 2.0}), kind="observation", given=given)
    assert_interval(
        row.iloc[0], stats.t(*cg.mnix.predictive(compute_subject_posterior(fit, 5), [1, 2]))
    )


def test_given_rows_leave_the_other_fitted_subjects_known(fit):
    new_rows = pd.DataFrame({"id": [3, 5, 77], "x": 2.0})
    table = fit.predict(new_rows, given=DATA[DATA["id"] == 9].assign(id=5))
    assert list(table["known"]) == [True, True, False]
    assert_close(table["estimate"], fit.predict(new_rows.assign(id=[3, 9, 77]))["estimate"], 1e-10)


def test_log_likelihood_is_multivariate_t(fit):
    rows, hyper = (
        DATA[DATA["id"] == 5],
        [field[11].to_numpy() for field in get_hyperparameter_draws(fit)],
    )
    expected = compute_multivariate_t_log_density(rows["y"], np.c_[np.ones(8), rows["x"]], *hyper)
    assert_close(fit.log_likelihood().sel(chain=0, draw=11, subject=5), expected, 1e-10)
    assert_close(fit.log_likelihood(rows)[0, 11, 0], expected, 1e-10)


def test_loo_matches_refit_without_the_subject(fit):
    is_held_out = DATA["id"] == 5
    densities = np.exp(MODEL.fit(DATA[~is_held_out]).log_likelihood(DATA[is_held_out]).to_numpy())
    result = fit.loo()
    pointwise = result.loo_i if hasattr(result, "loo_i") else result.elpd_i
    error = np.sqrt(2 / densities.size) * densities.std() / densities.mean()
    assert abs(pointwise.sel(subject=5) - np.log(densities.mean())) < 4 * error


def test_extension_likelihood_and_predictions_match_scipy(extended_fit):
    rows = DECAY_DATA[DECAY_DATA["id"] == 3]
    lam, omega, nu, tau, gamma = (draws[0].to_numpy() for draws in extended_fit.posterior.values())
    X = np.c_[np.ones(len(rows)), np.exp(-gamma[11] * rows["t"])]
    expected = compute_multivariate_t_log_density(
        rows["y"], X, lam[11], omega[11], nu[11] * rows["x"].max(), tau[11]
    )
    assert_close(extended_fit.log_likelihood()[0, 11, 3], expected, 1e-9)

    row = extended_fit.predict(pd.DataFrame({"t": [4], "x": 0.01}), kind="observation").iloc[0]
    hyper = cg.mnix.Hyperparameters(lam, omega, 0.01 * nu, tau)
    x = np.c_[np.ones(len(gamma)), np.exp(-4 * gamma)]
    assert_interval(row, stats.t(*cg.mnix.predictive(hyper, x)))


def test_subject_covariates_can_change_every_hyperparameter():
    def transform_hyperparameters(params, hyper, subject):
        return {
            "lam": hyper.lam + params["effect"] * subject["arm"],
            "omega": hyper.omega * (1 + subject["arm"]),
            "tau": hyper.tau * jnp.exp(subject["arm"]),
        }

    data = DATA.assign(arm=DATA["id"] % 2, y=DATA["y"] + 5 * (DATA["id"] % 2))
    parameters = {"effect": dist.Normal(0, 10).expand([2])}
    model = cg.LocationScale(
        "y ~ x", subject="id", parameters=parameters, hyperparameters=transform_hyperparameters
    )
    fit = model.fit(data)
    lam, omega, nu, tau, effect = (draws[0, 11].to_numpy() for draws in fit.posterior.values())
    rows = data[data["id"] == 5]
    X = np.c_[np.ones(8), rows["x"]]
    expected = compute_multivariate_t_log_density(
        rows["y"], X, lam + effect, 2 * omega, nu, tau * np.e
    )
    assert_close(fit.log_likelihood()[0, 11, 5], expected, 1e-9)
    table = fit.summary().loc[["effect[0]", "effect[1]"]]
    assert (np.abs(table["mean"] - [5, 0]) < 4 * table["sd"]).all()


def test_loaded_fit_matches_saved_fit(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    loaded = cg.load(tmp_path / "fit.nc")
    assert loaded.posterior.identical(fit.posterior)
    assert str(loaded) == str(fit)
    assert loaded.subjects().equals(fit.subjects())
    assert loaded.predict(DATA).equals(fit.predict(DATA))
    np.testing.assert_equal(loaded.mode, fit.mode)


def test_loaded_extension_requires_attach(extended_fit, tmp_path):
    extended_fit.save(tmp_path / "fit.nc")
    loaded = cg.load(tmp_path / "fit.nc")
    assert loaded.summary().equals(extended_fit.summary())
    with pytest.raises(ValueError, match=r"fit.attach\(model\)"):
        loaded.subjects()
    with pytest.raises(ValueError, match="Attach the model that was fitted"):
        loaded.attach(MODEL)
    assert loaded.attach(DECAY_MODEL).predict(DECAY_DATA).equals(extended_fit.predict(DECAY_DATA))


def test_pickling_omits_lambdas_and_copying_keeps_them(extended_fit):
    expected, restored = extended_fit.predict(DECAY_DATA), pickle.loads(pickle.dumps(extended_fit))
    with pytest.raises(ValueError, match=r"fit.attach\(model\)"):
        restored.subjects()
    for other in (
        restored.attach(DECAY_MODEL),
        copy.copy(extended_fit),
        copy.deepcopy(extended_fit),
    ):
        assert other.predict(DECAY_DATA).equals(expected)


def test_attach_without_signature_compares_the_mode(extended_fit):
    unsigned = replace(extended_fit._detach_extension(), _signature=None)
    assert unsigned.attach(DECAY_MODEL).predict(DECAY_DATA).equals(extended_fit.predict(DECAY_DATA))
    # Changed observations move the mode as a changed model does, and need no other program.
    observations = unsigned._observations
    changed = observations._replace(columns={"t": 1.2 * observations.columns["t"]})
    with pytest.raises(ValueError, match="differs from the fitted one"):
        replace(unsigned, _observations=changed).attach(DECAY_MODEL)


def test_attach_compares_functions_exactly_on_the_machine_that_fitted(extended_fit):
    def compute_terms(params, rows):
        return {"decay": jnp.exp(-params["gamma"] * rows["t"]) + (rows["t"] == 0.12345)}

    with pytest.raises(ValueError, match="parameters=, terms= or hyperparameters="):
        extended_fit.attach(replace(DECAY_MODEL, terms=compute_terms))


def test_extended_members_survive_other_hosts_files_and_an_interrupt(
    extended_fit, tmp_path, monkeypatch
):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    datasets = {"a": DECAY_DATA}
    monkeypatch.setattr(hosts, "gather_bytes", lambda message: [message] * 2)
    fits = DECAY_MODEL.fit_many(datasets, folder=tmp_path, progress=False)
    received = hosts.exchange_results(fits, datasets, lambda path, _: cg.load(path))["a"]
    monkeypatch.setattr(cg.LocationScale, "_fit_problem", raise_interrupt)
    with pytest.raises(cg.Interrupted) as caught:
        DECAY_MODEL.fit_many({"a": DECAY_DATA, "b": DECAY_DATA}, folder=tmp_path, progress=False)
    for fit in (received.attach(DECAY_MODEL), caught.value.fit["a"]):
        assert fit.predict(DECAY_DATA).equals(extended_fit.predict(DECAY_DATA))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.subjects([3, 77]), "no subject 77"),
        (lambda fit: fit.subject_draws([]), "empty list"),
        (lambda fit: fit.subjects(level=95), "between 0 and 1"),
        (lambda fit: fit.predict(DATA, kind="link"), "kind must be one of"),
        (lambda fit: fit.predict(DATA[["x"]], given=DATA), "subject id 'id' is not a column"),
        (lambda fit: fit.log_likelihood(DATA.assign(y=np.nan)), "no observed value"),
        (lambda fit: fit.subject_draws([0] * 10**5), "GiB.*fewer ids"),
    ],
)
def test_invalid_arguments_raise(fit, call, message):
    with pytest.raises(ValueError, match=message):
        call(fit)
