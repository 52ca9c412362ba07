"""The marginal log posterior as a function of one vector, for optimizers and other samplers."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from clustglmm_jax._jax.precision import enable_float64, run_in_float64
from clustglmm_jax.design.variables import from_data_scale, to_data_scale
from clustglmm_jax.inference.modes import pack_draw
from clustglmm_jax.inference.target import Target
from clustglmm_jax.models.coordinates import Coordinates
from clustglmm_jax.models.marginal import QuadratureRule
from clustglmm_jax.models.marginal_mixture import compute_label_log_joint
from clustglmm_jax.models.mixture import compute_marginal_log_prior
from clustglmm_jax.models.parameters import Draws, Parameters, constrain
from clustglmm_jax.models.structure import Structure
from clustglmm_jax.posterior.identified import IdentifiedPosterior

Vector = Float[np.ndarray, " coordinate"]


class LogDensity:
    """The log posterior density of an unconstrained vector, up to a constant.

    Labels, random effects and the priors' hyperparameters are integrated out, so vectors and
    `params` correspond one to one. The density includes the Jacobian of that map.

    Attributes
    ----------
    initial_vector
        The mean of a short fit, which lies in the best mode that it found.
    """

    def __init__(self, pilot: IdentifiedPosterior, nodes: int | None) -> None:
        dataset, draws = pilot.dataset, pilot.draws.merge_chains()
        self._design, self._target = dataset.design, dataset.target
        self._structure = dataset.layout.data.structure
        self._template = pilot.run.chains[0].state.parameters
        self._constant = dataset.layout.constants.sum()
        quadrature = dataset.layout.quadrature
        self._rule = (
            quadrature.choose_rule(draws, precise=True)
            if nodes is None
            else quadrature.build_fixed_rule(nodes)
        )
        self.initial_vector: Vector = self._pack_draw(Draws(*(x.mean(0) for x in draws)))

    def __repr__(self) -> str:
        return f"LogDensity({len(self.initial_vector)} coordinates)"

    @run_in_float64
    def __call__(self, vector: Float[ArrayLike, " coordinate"]) -> Float[Array, ""]:
        """Return the log-density. It can be traced by `jax.jit`, `grad`, `hessian` and `vmap`."""
        if not jax.config.values["jax_enable_x64"]:
            raise ValueError(
                "Tracing the log-density needs float64. Call "
                "jax.config.update('jax_enable_x64', True) first."
            )
        arguments = self._target, self._template, self._rule, self._validate_vector(vector)
        return _compute_log_posterior(*arguments, int(self._rule.node_count)) + self._constant

    def to_params(self, vector: Float[ArrayLike, " coordinate"]) -> dict[str, np.ndarray]:
        """Return the parameters on the data's scale, as `Model.simulate` takes them."""
        with enable_float64():
            parameters, _ = _unpack_vector(
                self._structure, self._template, self._validate_vector(vector)
            )
            coefficients = constrain(self._structure, parameters.coefficients)
            weights = jnp.exp(parameters.log_weights)
        arrays = weights, coefficients, parameters.precision, parameters.random_precision
        return to_data_scale(self._design, Draws(*map(np.asarray, arrays)))

    def to_vector(self, params: Mapping[str, Any]) -> Vector:
        """Invert `to_params`."""
        draw, count = from_data_scale(self._design, params), self._structure.component_count
        if np.count_nonzero(draw.weights) != count or len(draw.weights) != count:
            raise ValueError(
                f"params['weights'] must have {count} positive values, not {draw.weights.tolist()}."
            )
        return self._pack_draw(draw)

    def _pack_draw(self, draw: Draws) -> Vector:
        with enable_float64():
            return np.array(_pack_vector(self._structure, self._template, draw))

    def _validate_vector(self, vector: Any) -> Array:
        if (vector := jnp.asarray(vector, float)).shape != self.initial_vector.shape:
            raise ValueError(
                f"vector has shape {vector.shape}, but needs {self.initial_vector.shape}."
            )
        return vector


@jax.jit
def _unpack_vector(
    structure: Structure, template: Parameters, vector: Array
) -> tuple[Parameters, Array]:
    """Return the parameters and the log Jacobian. log ν follows the entries of `Coordinates`."""
    coordinates = Coordinates(structure)
    x, log_nu = jnp.split(vector, [coordinates.size])
    log_nu = log_nu.reshape(len(template.precision), len(structure.log_nu_indices))
    coefficients = template.coefficients.at[:, structure.log_nu_indices].set(log_nu)
    return coordinates.unpack(x, template._replace(coefficients=coefficients))


@jax.jit
def _pack_vector(structure: Structure, template: Parameters, draw: Draws) -> Array:
    parameters = template._replace(
        log_weights=jnp.log(draw.weights),
        coefficients=draw.coefficients,
        precision=draw.precision,
        random_precision=draw.random_precision,
    )
    log_nu = draw.coefficients[: len(draw.precision), structure.log_nu_indices]
    return jnp.append(pack_draw(structure, parameters), log_nu)


@partial(jax.jit, static_argnames="node_count")
def _compute_log_posterior(
    target: Target, template: Parameters, rule: QuadratureRule, vector: Array, node_count: int
) -> Array:
    data, structure = target.data, target.data.structure
    parameters, log_jacobian = _unpack_vector(structure, template, vector)
    by_subject = jax.nn.logsumexp(compute_label_log_joint(data, parameters, rule, node_count), 0)
    log_prior = compute_marginal_log_prior(structure, target.hyper, parameters)
    return log_prior + log_jacobian + by_subject.sum(where=data.is_present)
