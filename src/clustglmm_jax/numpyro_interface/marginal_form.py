"""The marginal form: the parameters as sites, with labels and random effects integrated out."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.tree_util import Partial
from jaxtyping import Array, Float
from numpyro import distributions as dist

from clustglmm_jax.inference import quadrature
from clustglmm_jax.inference.modes import pack_draws
from clustglmm_jax.models.coordinates import Coordinates
from clustglmm_jax.models.likelihood import Data
from clustglmm_jax.models.marginal import QuadratureRule
from clustglmm_jax.models.mixture import compute_conditional_log_prior, compute_log_normalizer
from clustglmm_jax.models.parameters import Parameters, PriorArrays
from clustglmm_jax.models.structure import Structure
from clustglmm_jax.posterior.identified import IdentifiedPosterior

# With a factor on the effects: the default limits for each effect and for all together, the minimum
# for a trapezoidal rule, and the largest rule that estimates the error of another.
_MAX_EFFECT_NODES, _MAX_NODES, _MIN_TRAPEZOID_NODES, _MAX_REFERENCE_NODES = 32, 256, 12, 4096
_MODE_COORDINATE = 1.5  # of each of two modes; NumPyro starts a chain between -2 and 2


@dataclass(frozen=True, eq=False)
class MarginalForm:
    """The pilot's `modes`, with the best first, center and scale the main site."""

    modes: Sequence[IdentifiedPosterior]

    @property
    def pilot(self) -> IdentifiedPosterior:
        return self.modes[0]

    def sample_parameters(self, prefix: str) -> Parameters:
        """Declare the sites, and add their prior."""
        structure, hyper = self.pilot.dataset.layout.data.structure, self.pilot.dataset.hyper
        effect_count = structure.effect_count
        base = jax.tree.map(jnp.asarray, self.pilot.run.chains[0].state.parameters)

        def sample_site(name: str, prior: dist.Distribution, *shape: int) -> Array:
            if not math.prod(shape + prior.event_shape):
                return jnp.zeros(shape + prior.event_shape)
            return numpyro.sample(f"{prefix}.{name}", prior.expand(shape).to_event(len(shape)))

        e0 = sample_site("e0", dist.Gamma(hyper.e0_shape, hyper.e0_rate))
        rate = jnp.full_like(base.precision_rate, hyper.precision_rate)
        if not hyper.precision_rate:
            prior = dist.Gamma(hyper.precision_rate_shape, hyper.precision_rate_rate)
            rates = sample_site("precision_rate", prior, int(structure.has_sigma.sum()))
            rate = rate.at[structure.has_sigma].set(rates)
        # Bartlett's decomposition of a Wishart matrix, which unlike NumPyro's needs no LAPACK call.
        copy_count = len(base.random_scale)
        df = hyper.scale_df - hyper.is_scale_full * np.arange(effect_count)
        prior = dist.Gamma(df / 2, hyper.scale_rate / 2)
        pivots = sample_site("scale", prior, copy_count, effect_count)
        row, column = np.tril_indices(effect_count if hyper.is_scale_full else 0, -1)
        shear = sample_site("shear", dist.Normal(0, hyper.scale_rate**-0.5), copy_count, len(row))
        root = (jnp.sqrt(pivots)[..., None] * jnp.eye(effect_count)).at[:, row, column].set(shear)
        base = base._replace(e0=e0, precision_rate=rate, random_scale=root @ root.mT)
        nu = structure.log_nu_indices
        prior = dist.Normal(hyper.coefficient_mean[nu], hyper.coefficient_precision[nu] ** -0.5)
        log_nu = sample_site("log_nu", prior, len(base.precision), len(nu))
        coefficients = base.coefficients.at[:, nu].set(hyper.coefficient_mean[nu])
        base = base._replace(coefficients=coefficients)

        center, basis = self._whitening
        whitened = sample_site("standardised", dist.Normal().mask(False), len(center))
        parameters, log_prior = _unpack_vector(structure, hyper, center + basis @ whitened, base)
        numpyro.factor(f"{prefix}.prior", log_prior)
        return parameters._replace(coefficients=parameters.coefficients.at[:, nu].set(log_nu))

    def choose_rules(
        self, data: Data, nodes: int | None
    ) -> tuple[QuadratureRule, QuadratureRule | None]:
        """Return the rule and, with a factor on the effects, a finer one that shows its error."""
        size, layout = data.structure.non_gaussian_count, self.pilot.dataset.layout
        if nodes is not None:  # which this call validates
            rule = layout._replace(data=data).quadrature.build_fixed_rule(nodes)
        if not data.structure.factor_effects:
            return self.pilot.rule if nodes is None else rule, None
        count = nodes or min(int(_MAX_NODES ** (1 / size)), _MAX_EFFECT_NODES)
        is_grid = nodes is not None or count >= 3
        build_lattice = partial(quadrature.build_lattice_rule, size)
        rule = _build_grid(count, size) if is_grid else build_lattice(_MAX_NODES)
        finer_count = max(count * 3 // 2, count + 2)
        if finer_count**size <= max(_MAX_REFERENCE_NODES, 4 * rule.node_count) and is_grid:
            return rule, _build_grid(finer_count, size)
        return rule, build_lattice(_MAX_REFERENCE_NODES, seed=1)

    @cached_property
    def _whitening(self) -> tuple[Float[np.ndarray, " x"], Float[np.ndarray, "x x"]]:
        """Whiten the best mode, and stretch the axes that lead to others, so that starts span all.

        The stretched directions are axes, which lets a diagonal mass matrix undo the stretch.
        """
        points = [_pack_posterior(mode) for mode in self.modes]
        covariance = np.atleast_2d(np.cov(points[0].T))
        root = np.linalg.cholesky(covariance + 0.02 * np.diag(np.diag(covariance)))
        means = np.array([x.mean(0) for x in points])
        if len(means) == 1:
            return means[0], root
        deviations = np.linalg.solve(root, (means - means.mean(0)).T)
        axes = np.linalg.svd(deviations)[0]
        scales = np.maximum(abs(axes.T @ deviations).max(1) / _MODE_COORDINATE, 1)
        return means.mean(0), root @ axes * scales


@jax.jit
def _unpack_vector(
    structure: Structure, hyper: PriorArrays, x: Array, base: Parameters
) -> tuple[Parameters, Array]:
    """Return the parameters, and the log prior of `x` given the other sites."""
    parameters, log_jacobian = Coordinates(structure).unpack(x, base)
    log_prior = log_jacobian + compute_conditional_log_prior(structure, hyper, parameters)
    return parameters, log_prior + compute_log_normalizer(structure, hyper, parameters)


def _pack_posterior(identified: IdentifiedPosterior) -> Float[np.ndarray, "draw x"]:
    structure = identified.dataset.layout.data.structure
    weights, coefficients, precision, random_precision = identified.draws.merge_chains()
    draws = Parameters(np.log(weights), None, coefficients, precision, None, random_precision, None)
    with jax.ensure_compile_time_eval():
        return np.asarray(jax.jit(partial(pack_draws, structure))(draws))


def _build_grid(count: int, size: int) -> QuadratureRule:
    """Return a product rule of `count` nodes in each of `size` dimensions, for a factor.

    Few nodes are Gauss-Hermite's. More form a trapezoidal rule in ``asinh z``, which is denser at
    the center and reaches further, for factors with a kink or heavy tails.
    """
    if count < _MIN_TRAPEZOID_NODES:
        return quadrature.build_grid_rule([count] * size)._replace(node_count=count**size)
    scale, radius = max(32 / count, 0.7), min(7 * max(count / 16, 1), 30)
    steps = np.linspace(-1, 1, count) * np.arcsinh(radius / scale)
    steps = np.array(list(itertools.product(steps, repeat=size)))
    nodes = scale * np.sinh(steps)
    log_weights = (np.log(np.cosh(steps)) - nodes**2 / 2).sum(1)
    return QuadratureRule(nodes, log_weights, len(nodes), is_lattice=False, adaptation_count=2)


def hoist_factor_inputs(data: Data) -> Data:
    """Turn the values that the factor closes over into leaves, which `stop_gradient` reaches."""
    assert data.factor is not None
    vectors = jnp.zeros((data.structure.size, data.counts.shape[1]))
    factor, inputs = jax.closure_convert(data.factor, vectors[0].astype(int), vectors)
    return data._replace(factor=Partial(lambda inputs, *x: factor(*x, *inputs), inputs))
