"""The digest of an extension identifies its compiled programs and its saved fits."""

import os
import subprocess
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import clustglmm_jax as cg
from clustglmm_jax.location_scale import Prior
from clustglmm_jax.location_scale.standardization import _apply_prior_center
from tests.io.test_formats import FORMATS_DIRECTORY, create_extended_model
from tests.support.location_scale_data import simulate_decays

pytestmark = pytest.mark.extended

DATA = simulate_decays(0)[0]
TABLE = np.ones(2000)


def compute_curve(rate, t):
    return jnp.exp(-rate * t * jnp.asarray(TABLE)[t.astype(int)])


def compute_terms(params, rows):
    return {f"decay{k}": compute_curve(k * params["rate"].sum(), rows["t"]) for k in (1, 2)}


def create_model(prior=None, terms=compute_terms):
    parameters = {"rate": dist.LogNormal(-2, 1.5) if prior is None else prior}
    return cg.LocationScale(
        "y ~ 1", subject="id", prior="losmix", parameters=parameters, terms=terms
    )


def build_structure(model):
    return model._build_problem(DATA)[0].structure


def compute_terms_with_inner_jit(params, rows):
    return {"decay": jax.jit(lambda rate, t: compute_curve(rate, t))(params["rate"], rows["t"])}


@pytest.mark.parametrize("function", [compute_terms, compute_terms_with_inner_jit])
def test_digest_changes_with_a_captured_constant(function, monkeypatch):
    same_model = create_model(terms=function)
    before = build_structure(same_model)
    assert build_structure(same_model) == before
    monkeypatch.setitem(globals(), "TABLE", 1.0 + (np.arange(2000) == 1000))
    assert build_structure(same_model).digest != before.digest


def test_digest_depends_on_priors_initial_values_and_columns():
    priors = [0.1, 0.2, dist.Normal(1, 2), dist.Normal(2, 1)]
    priors += [family(0, 1).expand([1]) for family in (dist.Normal, dist.Cauchy)]
    models = [create_model(prior) for prior in priors] + [
        create_model(terms=lambda params, rows: {"z": params["rate"] * rows["t"] ** rows["x"]}),
        create_model(terms=lambda params, rows: {"z": params["rate"] * rows["x"] ** rows["t"]}),
    ]
    assert len({build_structure(model).digest for model in models}) == len(models)


def test_digest_ignores_outer_jit():
    assert (
        build_structure(create_model(terms=jax.jit(compute_terms))).digest
        == build_structure(create_model()).digest
    )


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_digest_is_equal_across_processes(hash_seed):
    environment = os.environ | {"PYTHONHASHSEED": hash_seed}
    output = subprocess.check_output([sys.executable, "-m", __name__], env=environment, text=True)
    assert output.strip() == build_structure(create_model()).digest


def create_terms(function, name="decay", column="x"):
    return lambda params, rows: {name: jnp.exp(-params["rate"] * function(rows[column]))}


def test_attach_accepts_an_equivalent_model_on_another_machine():
    equivalent = create_extended_model(terms=create_terms(lambda x: 3 * x / 3), prior=Prior())
    assert not cg.load(FORMATS_DIRECTORY / "2-extended.nc").attach(equivalent)._is_detached


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"formula": "normal ~ w"}, "formula"),
        ({"subject": "site"}, "subject="),
        ({"prior": "losmix"}, "its prior="),
        ({"prior": Prior(log_nu_sd=1)}, "its prior="),
        ({"prior": Prior(centre={"lam": [0, 0], "omega": np.eye(2), "nu": 5, "tau": 1})}, "prior="),
        ({"parameters": {"rate": dist.LogNormal(-1, 0.51)}}, "its parameters=\\."),
        ({"terms": create_terms(jnp.positive, name="other")}, "names of terms="),
        ({"terms": create_terms(jnp.positive, column="w")}, "columns read by terms="),
        ({"terms": create_terms(lambda x: 1.001 * x)}, "its terms="),
        ({"terms": create_terms(lambda x: x.clip(max=2))}, "its terms="),  # beyond the data
        ({"hyperparameters": lambda _, hyper, __: {"nu": 2 * hyper.nu}}, "its hyperparameters="),
    ],
)
def test_attach_names_what_differs_from_the_fitted_model(changes, message):
    with pytest.raises(ValueError, match=message):
        cg.load(FORMATS_DIRECTORY / "2-extended.nc").attach(create_extended_model(**changes))


def test_attach_compares_explicit_prior_center():
    fit = cg.load(FORMATS_DIRECTORY / "2-extended.nc")
    center = Prior(centre=fit.mode).centre
    scaling = _apply_prior_center(fit._estimate.scaling, np.eye(2), center)[0]
    fit = replace(fit, _estimate=replace(fit._estimate, scaling=scaling))
    same_model = create_extended_model(prior=Prior(centre=center))
    assert not fit.attach(same_model)._is_detached
    others = [Prior(centre=center | {name: 1.01 * value}) for name, value in center.items()]
    for prior in ["default", *others]:
        with pytest.raises(ValueError, match="its prior="):
            fit.attach(create_extended_model(prior=prior))


if __name__ == "__main__":
    print(build_structure(create_model()).digest)
