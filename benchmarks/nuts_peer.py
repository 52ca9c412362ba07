"""The psurvey model in NumPyro: labels marginalized, effects non-centered, K = 3."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import xarray as xr
from numpyro.infer import MCMC, NUTS, init_to_median

from clustglmm_jax.posterior.diagnostics import compute_convergence_table


def psurvey_model(subject, age, age_squared, income, trips, satisfaction):
    subject_count = subject.max() + 1
    weights = numpyro.sample("weights", dist.Dirichlet(np.full(3, 4.0)))
    sigma = numpyro.deterministic("sigma", numpyro.sample("precision", dist.Gamma(1, 15)) ** -0.5)
    beta_income = numpyro.sample("for_income", dist.Normal(0, sigma).expand([3, 3]))
    beta_trips = numpyro.sample("for_trips", dist.Normal().expand([3, 2]))
    beta_satisfaction = numpyro.sample("for_satisfaction", dist.Normal().expand([3, 1]))
    probabilities = numpyro.sample("shares", dist.Dirichlet(np.ones((3, 3))))
    cutpoints = numpyro.deterministic(
        "cutpoints", jax.scipy.special.logit(probabilities.cumsum(1)[:, :2])
    )
    sd = numpyro.sample("sd", dist.HalfNormal().expand([3]))
    cholesky_factor = numpyro.sample("root", dist.LKJCholesky(3))
    numpyro.deterministic(
        "correlations", (cholesky_factor @ cholesky_factor.T)[np.triu_indices(3, 1)]
    )
    effects = (
        sd[:, None]
        * cholesky_factor
        @ numpyro.sample("z", dist.Normal().expand([3, subject_count]))
    )[:, subject]

    design = np.stack([np.ones_like(age), age, age_squared])
    eta = beta_satisfaction * age + effects[2]
    row_log_probs = (
        dist.Normal(beta_income @ design + effects[0], sigma).log_prob(income)
        + dist.Poisson(jnp.exp(beta_trips @ design[:2] + effects[1])).log_prob(trips)
        + dist.OrderedLogistic(eta, cutpoints[:, None]).log_prob(satisfaction)
    )
    subject_log_probs = jax.ops.segment_sum(row_log_probs.T, subject, subject_count) + jnp.log(
        weights
    )
    numpyro.factor("subjects", jax.nn.logsumexp(subject_log_probs, axis=1).sum())


def compute_min_ess(data):
    """Return the minimum bulk ESS of one chain with 500 warm-up iterations and 500 draws."""
    columns = [data["age"], data["age"] ** 2, data["income"]]
    arguments = (
        data["i"].factorize()[0],
        *(((x - x.mean()) / x.std()).to_numpy() for x in columns),
        *data[["ntrips", "satisfaction"]].to_numpy().T,
    )
    with jax.enable_x64(True):
        kernel = NUTS(lambda: psurvey_model(*arguments), init_strategy=init_to_median)
        mcmc = MCMC(kernel, num_warmup=500, num_samples=500, progress_bar=False)
        mcmc.run(jax.random.key(0))
        samples = jax.device_get(mcmc.get_samples())
    reported = [
        x.reshape(500, -1) for name, x in samples.items() if name not in ("z", "root", "shares")
    ]
    draws = xr.Dataset({"x": (("chain", "draw", "k"), np.hstack(reported)[None])})
    return compute_convergence_table(draws)["ess_bulk"].min()
