"""The parameters of a mixture of GLMMs, and the densities that link them.

For subject i in component g, with random effects b_i::

    y_i ~ family(design · (θ_g, b_i) + offset, τ_g)        b_i ~ N(0, Σ_g)
    θ_g ~ normal, with cutpoints as log gaps                Σ_g⁻¹ ~ Wishart(ν, Ψ⁻¹)
    τ_g ~ Gamma(shape, rate)                                weights ~ Dirichlet(e0)

Ψ is the inverse of clustGLMM's Q. Cutpoints may have clustGLMM's Dirichlet prior instead.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from clustglmm_jax._jax.linalg import AnyArray, select_columns
from clustglmm_jax.models.structure import Structure

Coefficients = Float[AnyArray, "component coefficient"]
Scalar = Float[AnyArray, ""]


class Parameters(NamedTuple):
    """One draw on the standardised scale. A `copy` axis has length 1 for a shared parameter."""

    log_weights: Float[AnyArray, " component"]
    e0: Scalar
    coefficients: Coefficients  # unconstrained; every component repeats the shared ones
    precision: Float[AnyArray, "copy outcome"]  # τ; 1 for a family without one
    precision_rate: Float[AnyArray, " outcome"]
    random_precision: Float[AnyArray, "copy effect effect"]  # Σ⁻¹
    random_scale: Float[AnyArray, "copy effect effect"]  # Ψ


class PriorArrays(NamedTuple):
    """`Priors` as arrays, so that changing a value does not recompile."""

    coefficient_mean: Float[AnyArray, " coefficient"]
    coefficient_precision: Float[AnyArray, " coefficient"]  # 0 under a Dirichlet prior
    is_scaled_by_precision: Bool[AnyArray, " coefficient"]
    cutpoint_concentration: Scalar  # 0 if their prior is normal
    precision_shape: Scalar
    precision_rate: Scalar  # 0 if it is sampled
    precision_rate_shape: Scalar
    precision_rate_rate: Scalar
    random_df: Scalar
    scale_df: Scalar
    scale_rate: Scalar
    is_scale_full: Bool[AnyArray, ""]
    e0_shape: Scalar
    e0_rate: Scalar


def constrain(structure: Structure, coefficients: Coefficients) -> Coefficients:
    """Replace the logarithms of the gaps between cutpoints by the cutpoints themselves."""
    if not structure.is_gap.any():
        return coefficients
    increments = jnp.where(structure.is_gap, compute_gaps(structure, coefficients), coefficients)
    return increments @ structure.cumsum_matrix


def compute_gaps(structure: Structure, coefficients: Coefficients) -> Coefficients:
    """Return the gap below each cutpoint but an outcome's first, and 1 at every other index."""
    # The cap keeps an extreme proposal finite; its prior density is negligible either way.
    return jnp.exp(jnp.minimum(coefficients * structure.is_gap, 30))


def unconstrain(structure: Structure, coefficients: Coefficients) -> Coefficients:
    """Invert `constrain`."""
    increments = coefficients @ np.linalg.inv(structure.cumsum_matrix)
    return jnp.where(structure.is_gap, jnp.log(jnp.maximum(increments, 1e-12)), coefficients)


def compute_prior_precision(
    structure: Structure, hyper: PriorArrays, precision: Float[Array, "copy outcome"]
) -> Float[Array, "copy coefficient"]:
    """Return the precision of the normal prior on each coefficient."""
    tau = select_columns(precision, structure.coefficient_outcomes)
    return hyper.coefficient_precision * jnp.where(hyper.is_scaled_by_precision, tau, 1)


def get_prior_fractions(structure: Structure) -> Float[np.ndarray, " coefficient"]:
    """Return each component's fraction of a coefficient's log prior: shared ones count once."""
    is_varying = np.arange(structure.coefficient_count) < structure.cluster_coefficient_count
    return np.where(is_varying, 1, 1 / structure.component_count)


def select_components(parameters: Parameters, components: Int[AnyArray, " selected"]) -> Parameters:
    """Index the component axis of every parameter that has one. Takes NumPy or JAX arrays."""
    names = "log_weights", "coefficients", "precision", "random_precision", "random_scale"
    arrays = {name: getattr(parameters, name) for name in names}
    return parameters._replace(**{name: x[components] for name, x in arrays.items() if len(x) > 1})


def sum_by_copy(x: Shaped[Array, "component ..."], copy_count: int) -> Shaped[Array, "copy ..."]:
    """Sum statistics over the components that share a parameter."""
    return x if len(x) == copy_count else x.sum(0, keepdims=True)


def sum_scaled_prior_terms(
    structure: Structure,
    hyper: PriorArrays,
    parameters: Parameters,
    is_included: Bool[Array, " component"] | bool = True,
) -> tuple[Float[Array, "copy outcome"], Float[Array, "copy outcome"]]:
    """Return what the coefficients whose prior is scaled by τ add to its gamma shape and rate.

    Each acts on τ like one more residual.
    """
    one_hot = np.eye(len(structure.outcomes))[structure.coefficient_outcomes]
    mask = jnp.broadcast_to(is_included, structure.component_count)[:, None]
    scaled = mask * get_prior_fractions(structure) / 2 * hyper.is_scaled_by_precision
    squares = scaled * hyper.coefficient_precision * parameters.coefficients**2
    copy_count = len(parameters.precision)
    return sum_by_copy(scaled @ one_hot, copy_count), sum_by_copy(squares @ one_hot, copy_count)


def compute_coefficient_log_prior(
    structure: Structure,
    hyper: PriorArrays,
    precision: Float[Array, "copy outcome"],
    coefficients: Coefficients,
) -> Float[Array, " component"]:
    """Return the log prior of unconstrained `coefficients`, up to terms constant in them."""
    deviations = coefficients - hyper.coefficient_mean
    terms = -0.5 * compute_prior_precision(structure, hyper, precision) * deviations**2
    if not structure.is_cutpoint.any():
        return terms @ get_prior_fractions(structure)

    # A category's probability is F(c)·F(−c')·(1 − exp(c' − c)) between cutpoints c' < c, and the
    # Jacobians are the logistic density F(c)·F(−c) for each cutpoint, and each gap.
    cutpoints, concentration = constrain(structure, coefficients), hyper.cutpoint_concentration
    logistic = cutpoints - 2 * jnp.logaddexp(cutpoints, 0)
    log_gap_factor = jnp.log(-jnp.expm1(-compute_gaps(structure, coefficients)))
    dirichlet = structure.is_cutpoint * concentration * logistic
    dirichlet += structure.is_gap * ((concentration - 1) * log_gap_factor + coefficients)
    return (terms + jnp.where(concentration > 0, dirichlet, 0)) @ get_prior_fractions(structure)


class Draws(NamedTuple):
    """The parameters that the likelihood needs, standardised, with any leading axes.

    A `copy` axis has length 1 where all clusters share the parameter.
    """

    weights: Float[np.ndarray, "*draw cluster"]
    coefficients: Float[np.ndarray, "*draw cluster coefficient"]  # cutpoints among them
    precision: Float[np.ndarray, "*draw copy outcome"]
    random_precision: Float[np.ndarray, "*draw copy effect effect"]

    def select_draws(self, index: Any) -> "Draws":
        """Index the leading axes."""
        return Draws(*(x[index] for x in self))

    def merge_chains(self) -> "Draws":
        """Merge the chain and draw axes."""
        return Draws(*(x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]) for x in self))
