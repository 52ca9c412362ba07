"""The mixture's likelihood with the random effects integrated out, as a differentiable function."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from clustglmm_jax._jax.variates import SHARDED_GENERATOR
from clustglmm_jax.models import marginal
from clustglmm_jax.models.likelihood import Data
from clustglmm_jax.models.marginal import ClusterParameters, QuadratureRule
from clustglmm_jax.models.parameters import Parameters, constrain
from clustglmm_jax.models.state import select_by_label


@partial(jax.jit, static_argnames="node_count")
def compute_label_log_joint(
    data: Data, parameters: Parameters, rule: QuadratureRule, node_count: int
) -> Float[Array, "component subject"]:
    """Return the log-density of each subject's data and label, less `Layout.constants`."""
    rule, indices = rule._replace(node_count=node_count), jnp.arange(data.counts.shape[1])

    def evaluate_label(label: Int[Array, " 1"]) -> Array:
        inner, cluster, constant = _condition_on_labels(data, parameters, label)
        return constant + marginal.compute_log_marginal(inner, cluster, rule, indices)

    return jax.vmap(evaluate_label)(jnp.arange(data.structure.component_count)[:, None])


@jax.jit
def draw_subjects(
    data: Data,
    parameters: Parameters,
    terms: Array,
    rule: QuadratureRule,
    reference: QuadratureRule | None,
) -> tuple[Int[Array, " subject"], Float[Array, "effect subject"], Float[Array, ""]]:
    """Draw labels and effects, and sum the error of `terms` at those labels by `reference`.

    A model that NUTS or SVI runs has no PRNG key, and nothing else depends on this draw. So
    the bits of all `terms` seed it: any single one may be constant.
    """
    data, parameters, terms = lax.stop_gradient((data, parameters, terms))
    seed = lax.bitcast_convert_type(terms, jnp.uint32).sum((0, 1), dtype=jnp.uint32)
    key = jax.random.wrap_key_data(seed, impl=SHARDED_GENERATOR)
    label_key, effect_key = jax.random.split(key)
    labels = jax.random.categorical(label_key, terms, axis=0)
    start = jnp.zeros((data.structure.effect_count, len(labels)))
    inner, cluster, constant = _condition_on_labels(data, parameters, labels)
    effects = marginal.sample_effects(inner, cluster, start, effect_key, 64, 1e-3, rule)[1]
    error = jnp.zeros(())
    if reference is not None:
        arguments = inner, cluster, start, jnp.arange(len(labels))
        refined = marginal.compute_log_marginal_from(*arguments, reference, 1e-9)[1]
        error = jnp.sum(select_by_label(terms, labels) - constant - refined, where=data.is_present)
    return labels, effects[: len(start)], error


def _condition_on_labels(
    data: Data, parameters: Parameters, labels: Int[Array, " #subject"]
) -> tuple[Data, ClusterParameters, Float[Array, " subject"]]:
    """Return the arguments of `marginal`, and the log-density that is constant in the effects."""
    structure, factor, n = data.structure, data.factor, data.counts.shape[1]
    coefficients = constrain(structure, parameters.coefficients)
    arrays = coefficients, parameters.precision, parameters.random_precision
    cluster = ClusterParameters(*(jnp.moveaxis(x[labels % len(x)], 0, -1) for x in arrays))
    labels = jnp.broadcast_to(labels, n)
    prior = data.log_odds
    prior = parameters.log_weights[labels] if prior is None else select_by_label(prior, labels)
    data = data._replace(log_odds=None, factor=None)
    if factor is None:
        return data, cluster, prior

    def call_factor(factor: Partial, labels: Array, coefficients: Array, effects: Array) -> Array:
        coefficients = jnp.broadcast_to(coefficients, (structure.coefficient_count, n))
        return factor(labels, jnp.vstack([coefficients, effects]))

    effects_factor = Partial(call_factor, factor, labels, cluster.coefficients)
    if structure.factor_effects:
        return data._replace(factor=effects_factor), cluster, prior
    return data, cluster, prior + effects_factor(jnp.zeros((structure.effect_count, n)))
