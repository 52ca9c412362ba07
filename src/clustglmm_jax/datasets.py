"""Simulated example data."""

import numpy as np
import pandas as pd

from clustglmm_jax._validation import validate_integer
from clustglmm_jax.design.outcome import Outcome
from clustglmm_jax.mixture.model import Model


def survey(subjects: int = 400, *, missing: float = 0.02, seed: int = 0) -> pd.DataFrame:
    """Simulate a panel of graduates in their first twelve years of work, in three groups.

    Parameters
    ----------
    subjects, missing, seed
        The number of people, the fraction of outcome values that are missing, and the seed.

    Returns
    -------
    DataFrame
        One row for each interview: `person`; `years` since graduating; `city` (0 or 1); the
        outcomes `salary` (in thousands), `sick_days` (a count) and `outlook` (gloomy, mixed or
        bright); and the true `group`, which a real survey would not have.
    """
    rng = np.random.default_rng(validate_integer("seed", seed, 0))
    subject_count = validate_integer("subjects", subjects, 1)
    person = np.repeat(np.arange(1, subject_count + 1), rng.integers(5, 10, subject_count))
    visits = pd.DataFrame(
        {
            "person": person,
            "years": rng.uniform(0, 12, len(person)).round(1),
            "city": rng.integers(0, 2, subject_count)[person - 1],
        }
    ).sort_values(["person", "years"], ignore_index=True)
    outcomes = {
        "salary": Outcome("gaussian", cluster="years + I(years**2)", fixed="city"),
        "sick_days": Outcome("poisson", cluster="years"),
        "outlook": Outcome("ordinal", cluster="years", levels=["gloomy", "mixed", "bright"]),
    }
    sd = np.array([3.0, 0.4, 0.8])
    correlation = np.array([[1, -0.2, 0.4], [-0.2, 1, -0.5], [0.4, -0.5, 1]])
    params = {  # steady, rising and declining groups
        "weights": [0.5, 0.3, 0.2],
        "beta_salary": [[32, 1.0, 0], [34, 1.8, 0.06], [35, 2.8, -0.2]],
        "fixed_salary": [4],
        "sigma_salary": [3, 4, 4],
        "beta_sick_days": [[1.0, 0], [0.9, -0.06], [0.6, 0.12]],
        "beta_outlook": [[0], [0.15], [-0.25]],
        "cutpoints_outlook": [[-1.2, 1.0], [-1.0, 0.8], [-2.0, 0]],
        "random_cov": correlation * np.outer(sd, sd),
    }
    data, groups = Model(outcomes, subject="person").simulate(visits, params, seed=seed + 1)
    for name in outcomes:
        data[name] = data[name].mask(rng.random(len(data)) < missing)
    return data.assign(salary=data["salary"].round(1), group=data["person"].map(groups))
