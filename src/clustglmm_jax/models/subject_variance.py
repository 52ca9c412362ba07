"""Gaussian outcomes with a subject-specific variance, as in the mNIX model.

A subject's precision is τ·λ with ``λ ~ Gamma(ν/2, ν/2)``, so its variance is scaled inverse
chi-square. `log_prob` is the unnormalized Gaussian one, ``−½ Σ residuals²``, of `count` rows.
"""

import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array

from clustglmm_jax._jax.linalg import AnyArray
from clustglmm_jax.models.families import FamilyParameter

NU = FamilyParameter("nu", "positive", prior_median=10.0, prior_sd=1.25)


def compute_posterior(
    log_prob: AnyArray, count: AnyArray, precision: AnyArray, nu: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """Return the gamma shape and rate of λ."""
    return (nu + count) / 2, nu / 2 - precision * log_prob


def compute_log_likelihood(log_prob: Array, count: Array, precision: Array, nu: Array) -> Array:
    """Integrate λ out: return a multivariate t log-density, less the Gaussian's constant."""
    constant = gammaln((nu + count) / 2) - gammaln(nu / 2) + count / 2 * jnp.log(2 * precision / nu)
    return constant + compute_residual_term(log_prob, count, precision, nu)


def compute_residual_term(log_prob: Array, count: Array, precision: Array, nu: Array) -> Array:
    """Return the term of `compute_log_likelihood` that depends on the residuals."""
    return -(nu + count) / 2 * jnp.log1p(-2 * precision * log_prob / nu)
