"""Employers pay differently: an effect that several subjects share, beside the mixture."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC

import clustglmm_jax as cg

numpyro.enable_x64()

premiums = np.array([-6.0, -3, -1, 0, 4, 6])
data = cg.datasets.survey()
employer = data["person"].to_numpy() % len(premiums)
data["salary"] += premiums[employer]

outcomes = {
    "salary": cg.Outcome("gaussian", cluster="years + I(years**2)", fixed="city"),
    "sick_days": cg.Outcome("poisson", cluster="years"),
}
mixture = cg.Model(outcomes, subject="person", max_clusters=10).to_numpyro(data)


def model():
    spread = numpyro.sample("spread", dist.HalfNormal(10))
    # With sum zero, the premiums cannot trade off against the clusters' intercepts.
    premium = numpyro.sample("premium", dist.ZeroSumNormal(spread, premiums.shape))
    mixture.sample(offsets={"salary": premium[employer]})


kernel = cg.hmc_gibbs(model).kernel()
mcmc = MCMC(kernel, num_warmup=300, num_samples=1000, num_chains=2, chain_method="sequential")
mcmc.run(jax.random.key(0))
samples = mcmc.get_samples(group_by_chain=True)
print("True premiums:", premiums)
numpyro.diagnostics.print_summary({name: samples[name] for name in ("premium", "spread")})
print(mixture.to_fit(samples))
