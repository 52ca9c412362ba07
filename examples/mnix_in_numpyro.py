"""The mNIX marginal as one line of a larger NumPyro model.

Patients are nested in clinics, which shift their level. Each patient's own line and residual SD
are integrated out, so NUTS moves in 16 dimensions instead of 376.

Run it as ``python examples/mnix_in_numpyro.py``.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

from clustglmm_jax import mnix

numpyro.enable_x64()

CLINICS, PATIENTS, VISITS = 8, 120, 10
rng = np.random.default_rng(0)
clinic, true_levels = np.arange(PATIENTS) % CLINICS, rng.normal(2, 1.5, CLINICS)
true_lam = np.column_stack([true_levels[clinic], np.full(PATIENTS, -0.5)])
beta, sigma = mnix.simulate(jax.random.key(0), mnix.Hyperparameters(true_lam, np.eye(2), 8, 0.5))
patient = np.repeat(np.arange(PATIENTS), VISITS)
X = np.column_stack([np.ones(len(patient)), rng.normal(size=len(patient))])
y = rng.normal(np.sum(X * beta[patient], axis=1), sigma[patient])


def model(statistics, clinic):
    mean = numpyro.sample("mean", dist.Normal(0, 10))
    spread = numpyro.sample("spread", dist.HalfNormal(3))
    with numpyro.plate("clinics", CLINICS):
        level = numpyro.sample("level", dist.Normal(mean, spread))
    slope = numpyro.sample("slope", dist.Normal(0, 10))
    entries = numpyro.sample("log_cholesky", dist.Normal(0, 2).expand([3]).to_event())
    hyper = mnix.Hyperparameters(
        lam=jnp.column_stack([level[clinic], jnp.full(len(clinic), slope)]),
        omega=mnix.from_log_cholesky(entries),
        nu=numpyro.sample("nu", dist.LogNormal(3, 1.5)),
        tau=numpyro.sample("tau", dist.LogNormal(0, 2)),
    )
    numpyro.factor("y", mnix.log_marginal(hyper, statistics).sum())


statistics = mnix.sufficient_statistics(y, X, patient)
mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=1000, progress_bar=False)
mcmc.run(jax.random.key(1), statistics, clinic)
mcmc.print_summary()
print("True levels:", true_levels.round(2))

# A patient's own effects come back afterwards, from the conjugate update at each draw.
draws = mcmc.get_samples()
lam = jnp.column_stack([draws["level"][:, clinic[0]], draws["slope"]])
omega = mnix.from_log_cholesky(draws["log_cholesky"])
first = mnix.sufficient_statistics(y[patient == 0], X[patient == 0])
posterior = mnix.update(mnix.Hyperparameters(lam, omega, draws["nu"], draws["tau"]), first)
_, sigmas = mnix.simulate(jax.random.key(2), posterior)
print(f"Patient 0 has sigma {sigmas.mean():.2f} ± {sigmas.std():.2f}; the truth is {sigma[0]:.2f}.")
