"""The parameters, labels and random effects together, and each subject's density there."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from clustglmm_jax._jax import linalg
from clustglmm_jax._jax.fusion import jit_without_inlining, prevent_fusion
from clustglmm_jax._jax.linalg import AnyArray, dot, multiply_matrix_vector, sum_short_axis, take
from clustglmm_jax.models.likelihood import Data, Evaluation, evaluate_vectors
from clustglmm_jax.models.parameters import Parameters, constrain


class State(NamedTuple):
    """A chain's position."""

    parameters: Parameters
    labels: Int[AnyArray, " subject"]
    effects: Float[AnyArray, "effect subject"]
    evaluation: Evaluation  # cached; depends only on the coefficients, labels and effects


def gather_copies(x: Float[Array, "copy *shape"], labels: Int[Array, " subject"]) -> Array:
    """Return each subject's copy of a parameter on a last axis, of length 1 for a single copy."""
    if len(x) == 1:
        return x[0][..., None]
    return prevent_fusion(jnp.moveaxis(take(prevent_fusion(x), labels), 0, -1))


def select_by_label(x: Float[Array, "... copy subject"], labels: Int[Array, " subject"]) -> Array:
    """Return ``x[..., labels[i], i]`` for each subject i."""
    if x.shape[-2] == 1:
        return x[..., 0, :]
    flat = x.reshape(*x.shape[:-2], x.shape[-2] * len(labels))
    indices = labels * len(labels) + jnp.arange(len(labels))
    return prevent_fusion(jnp.take(flat, indices, axis=-1, mode="clip"))


def build_membership(data: Data, labels: Int[Array, " subject"]) -> Array:
    """Return one-hot labels (component, subject), so that a product sums by component."""
    components = jnp.arange(data.structure.component_count)[:, None]
    return ((labels == components) & data.is_present).astype(float)


def sum_over_subjects(data: Data, x: Float[Array, " subject"]) -> Float[Array, ""]:
    """Sum `x` without padding. Unlike `jnp.sum`, a product rounds alike on any core count."""
    return jnp.vdot(*prevent_fusion((jnp.where(data.is_present, x, 0), jnp.ones_like(x))))


def build_subject_vectors(data: Data, state: State) -> Float[Array, "position subject"]:
    coefficients = constrain(data.structure, state.parameters.coefficients)
    shape = (coefficients.shape[1], len(state.labels))
    coefficients = jnp.broadcast_to(gather_copies(coefficients, state.labels), shape)
    return prevent_fusion(jnp.concatenate([coefficients, state.effects]))


def update_evaluation(data: Data, state: State) -> State:
    """Recompute `evaluation`. Call this after any change of coefficients, labels or effects."""
    return state._replace(evaluation=_evaluate_clipped(data, build_subject_vectors(data, state)))


@jit_without_inlining
def _evaluate_clipped(data: Data, vectors: Float[Array, "position subject"]) -> Evaluation:
    return clip_evaluation(evaluate_vectors(data, vectors))


def clip_evaluation(evaluation: Evaluation) -> Evaluation:
    log_prob, score = evaluation
    # Sums by component are matrix products, where one overflow would corrupt every component.
    log_prob = jnp.where(log_prob > -1e100, log_prob, -1e100)
    return Evaluation(log_prob, jnp.where(abs(score) < 1e100, score, 0))


def compute_log_likelihood(data: Data, state: State) -> Float[Array, " subject"]:
    """Return the terms of each subject's log-likelihood that depend on its subject vector."""
    precision = gather_copies(state.parameters.precision, state.labels)
    return dot(precision, state.evaluation.unnormalized_log_prob, -2) + evaluate_factor(data, state)


def evaluate_factor(data: Data, state: State) -> Float[Array, " subject"] | float:
    """Return each subject's log-likelihood term from an enclosing model."""
    factor = data.factor
    return 0.0 if factor is None else factor(state.labels, build_subject_vectors(data, state))


def compute_log_density(data: Data, state: State) -> Float[Array, " subject"]:
    """Return the unnormalized log-density of each subject's data and effects given its label."""
    parameters, labels = state.parameters, state.labels
    log_precision = gather_copies(jnp.log(parameters.precision), labels)
    normalizer = sum_short_axis(log_precision * data.counts, 0) / 2
    normalizer += gather_copies(linalg.compute_half_log_det(parameters.random_precision), labels)
    precision = gather_copies(parameters.random_precision, labels)
    gradient = multiply_matrix_vector(precision, state.effects)
    return compute_log_likelihood(data, state) + normalizer - dot(state.effects, gradient, -2) / 2
