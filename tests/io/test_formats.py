"""Files that earlier releases saved must load intact. `formats/` has some of each format version.

When the format changes, raise its version, migrate the old ones on reading, and add new files by
running this module. Never replace the old files.
"""

from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr

import clustglmm_jax as cg
from clustglmm_jax.io.container import FORMAT_VERSION
from tests.support.oracle import Oracle, simulate_visits
from tests.support.small_models import OUTCOMES, PRIORS

FORMATS_DIRECTORY = Path(__file__).parents[1] / "formats"


def create_extended_model(**changes):
    arguments = {
        "formula": "normal ~ 1",
        "subject": "id",
        "parameters": {"rate": dist.LogNormal(-1, 0.5)},
        "terms": lambda params, rows: {"decay": jnp.exp(-params["rate"] * rows["x"])},
    }
    return cg.LocationScale(**arguments | changes)


def compute_reference_values(fit, data):
    """Return values that depend on each group of the file, without compiling."""
    if isinstance(fit, cg.Fit):
        predictions = [
            fit.predict(data[:2], name, kind="typical", as_draws=True).mean(axis=1)
            for name in fit.model.outcomes
        ]
        values = [
            fit.probabilities[1],
            fit.random_effects()["mean"],
            fit.data["normal"],
            *predictions,
        ]
    else:
        values = [pd.Series(fit.mode["lam"])]
    return np.concatenate([fit.summary()["mean"], *values])


def list_stems(*kinds):
    return [f"{version}-{kind}" for version in range(1, FORMAT_VERSION + 1) for kind in kinds]


def compute_subject_deviance(fit):
    return fit.classify(nodes=1).subject_deviance.mean("draw")


@pytest.mark.parametrize(
    "stem", [*list_stems("mixture", "collapsed", "location-scale"), "2-extended"]
)
def test_every_format_opens(stem):
    fit, expected = (
        cg.load(FORMATS_DIRECTORY / f"{stem}.nc"),
        np.loadtxt(FORMATS_DIRECTORY / f"{stem}.txt"),
    )
    np.testing.assert_allclose(
        compute_reference_values(fit, simulate_visits(12, 4)), expected, rtol=1e-8
    )


@pytest.mark.parametrize("stem", list_stems("mixture", "collapsed"))
def test_every_format_classifies(stem):
    deviance = compute_subject_deviance(cg.load(FORMATS_DIRECTORY / f"{stem}.nc"))
    np.testing.assert_allclose(
        deviance, np.loadtxt(FORMATS_DIRECTORY / f"{stem}-classified.txt"), rtol=1e-7
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("stem", list_stems("mixture", "collapsed"))
def test_every_format_resumes_and_saves(stem, tmp_path):
    fit = cg.load(FORMATS_DIRECTORY / f"{stem}.nc")
    fit.resume(12, progress=False).save(tmp_path / "resumed.nc")
    raw = cg.load(tmp_path / "resumed.nc").raw
    xr.testing.assert_identical(raw["weights"][:, :8], fit.raw["weights"])
    assert raw.sizes["draw"] == 20
    assert (raw["acceptance"][:, 8:].mean(["chain", "draw"]) > 0).all()
    assert list(raw["move"]) == list(fit.raw["move"])


if __name__ == "__main__":
    outcomes = {name: OUTCOMES[name] for name in ("normal", "grade", "kind", "spread", "jumpy")}
    model = cg.Model(outcomes, subject="id", max_clusters=2, priors=PRIORS["default"])
    rng, oracle = np.random.default_rng(0), Oracle(model, simulate_visits(12, 4))
    data = oracle.frame.assign(
        **{k: y[0] for k, y in oracle.draw_outcomes(rng, oracle.draw_prior(rng, 1)).items()}
    )
    fits = {
        "mixture": model.fit(data, draws=8, warmup=8, chains=1),
        "collapsed": cg.Model(
            {"normal": cg.Outcome("gaussian", cluster="x")}, subject="id", clusters=2
        ).fit(data.assign(normal=rng.normal(size=len(data))), draws=8, chains=2),
        "location-scale": cg.LocationScale("normal ~ x", subject="id").fit(data, draws=100),
        "extended": create_extended_model().fit(data, draws=100),
    }
    # As if from another machine, so that `attach` compares the saved test points wherever it runs.
    signature = fits["extended"]._signature._replace(environment="")
    fits["extended"] = replace(fits["extended"], _signature=signature)
    FORMATS_DIRECTORY.mkdir(exist_ok=True)
    for kind, fit in fits.items():
        fit.save(FORMATS_DIRECTORY / f"{FORMAT_VERSION}-{kind}.nc")
        np.savetxt(
            FORMATS_DIRECTORY / f"{FORMAT_VERSION}-{kind}.txt",
            compute_reference_values(fit, oracle.frame),
            "%.12g",
        )
        if isinstance(fit, cg.Fit):
            path = FORMATS_DIRECTORY / f"{FORMAT_VERSION}-{kind}-classified.txt"
            np.savetxt(path, compute_subject_deviance(fit), "%.12g")
