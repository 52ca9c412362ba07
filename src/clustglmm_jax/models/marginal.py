"""A subject's likelihood in one cluster, with its random effects integrated out.

Let h(b) be the log-density of the subject's data and effects, b̂ its mode, and U'U = −h''(b̂)::

    ∫ exp h(b) db = Laplace's approximation · E exp excess(z),    b = b̂ + U⁻¹z,  z ~ N(0, I)

The excess is what the second-order expansion of h leaves out. Gaussian outcomes have none, so
their effects are integrated exactly, and a rule need only cover the *non-Gaussian* effects. A
subject-specific variance is integrated exactly given b, which makes its effects non-Gaussian too.

The identity holds for an expansion about any point, with b̂ the peak of that expansion. So a rule
with nodes needs only a point near the mode.

An enclosing model's factor is a term of h, so it moves b̂ and U. It makes the effects that it reads
non-Gaussian. Its curvature at b̂ may say little about its width, so a rule can then adapt its
nodes to the mean and covariance of exp h (Naylor and Smith 1982).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from clustglmm_jax._jax.fusion import prevent_fusion
from clustglmm_jax._jax.linalg import (
    AnyArray,
    compute_log_det,
    dot,
    invert_cholesky,
    multiply_matrix_vector,
    multiply_transposed_matrix_vector,
    sum_short_axis,
    take,
)
from clustglmm_jax.models import likelihood, subject_variance
from clustglmm_jax.models.likelihood import Data, compute_predictors, evaluate_non_gaussian

_MAX_STEPS = 300
_MODE_TOLERANCE = 1e-9  # a Newton step with less gain ends at the mode, up to rounding
# The scale of the logistic importance distribution. A lattice benefits from smoother boundaries.
_RANDOM_SCALE, _LATTICE_SCALE = 0.7, 0.8
_MIN_VARIANCE_RATIO = 0.02  # of one adaptation, where a single node holds all the mass
_MAX_CANCELLED_CURVATURE = 0.9  # the fraction that a convex factor may take from the expansion
_LOG_ZERO = -1e100  # unlike -inf, it has a finite gradient in a log-sum


class ClusterParameters(NamedTuple):
    """The parameters under which each subject is integrated. The last axis may have length 1."""

    coefficients: Float[AnyArray, "coefficient subject"]
    precision: Float[AnyArray, "outcome subject"]
    random_precision: Float[AnyArray, "effect effect subject"]


class QuadratureRule(NamedTuple):
    """Nodes for the expectation over the non-Gaussian effects. With none it is Laplace's method.

    A rule with `is_lattice` has a lattice of points in the unit cube. Each subject has a different
    shift of it, so that the errors of different subjects cancel.
    """

    nodes: Float[AnyArray, "node dim"]
    log_weights: Float[AnyArray, " node"]
    node_count: Int[AnyArray, ""] | int  # those in use; reverse-mode derivatives need a Python int
    is_lattice: Bool[AnyArray, ""] | bool
    adaptation_count: Int[AnyArray, ""] | int | None = None  # read only with a factor


class _Integrand(NamedTuple):
    """h, as a function of the effects alone, with the non-Gaussian ones last."""

    data: Data
    precision: Float[Array, "outcome subject"]
    nu: Float[Array, "variance subject"]
    prior: Float[Array, "effect effect subject"]


class _FactorExpansion(NamedTuple):
    value: Float[Array, " subject"]
    score: Float[Array, "effect subject"]
    curvature: Float[Array, "effect effect subject"]


class _NodeMap(NamedTuple):
    """The map ``z = mean + root' node`` of a rule's nodes."""

    mean: Float[Array, "dim subject"]
    root: Float[Array, "dim dim subject"]
    log_jacobian: Float[Array, " subject"]

    def apply(self, node: Array, log_weight: Array) -> tuple[Array, Array]:
        z = self.mean + multiply_transposed_matrix_vector(self.root, node)
        return z, log_weight + self.log_jacobian + (dot(node, node, -2) - dot(z, z, -2)) / 2


class _Expansion(NamedTuple):
    """The expansion of h about `effects`."""

    effects: Float[Array, "effect subject"]
    value: Float[Array, " subject"]  # without the factor
    gradient: Float[Array, "effect subject"]
    root: Float[Array, "effect effect subject"]  # U⁻¹, transposed
    peak: Float[Array, "effect subject"]  # where the expansion is largest, in the units of z
    outcome_terms: Float[Array, "outcome subject"]  # what each outcome adds to `value`
    score: Float[Array, "effect subject"]
    curvature: Float[Array, "effect effect subject"]
    factor: _FactorExpansion | None

    @property
    def objective(self) -> Float[Array, " subject"]:
        return self.value if self.factor is None else self.value + self.factor.value

    @property
    def gain(self) -> Float[Array, " subject"]:
        """Twice the increase from `effects` to the peak."""
        return dot(self.peak, self.peak, -2)

    @property
    def newton_step(self) -> Float[Array, "effect subject"]:
        return self.unwhiten(self.peak)

    def unwhiten(self, z: Float[Array, "effect subject"]) -> Float[Array, "effect subject"]:
        return multiply_transposed_matrix_vector(self.root, z)


def compute_log_marginal(
    data: Data, cluster: ClusterParameters, rule: QuadratureRule, indices: Int[Array, " subject"]
) -> Float[Array, " subject"]:
    """Return each subject's log-likelihood less `Layout.constants`, differentiable in `cluster`."""
    integrand = _build_integrand(data, cluster)
    return _integrate(integrand, _expand(integrand, _find_mode(integrand)), rule, indices)


def compute_log_marginal_from(
    data: Data,
    cluster: ClusterParameters,
    start: Float[Array, "effect subject"],
    indices: Int[Array, " subject"],
    rule: QuadratureRule,
    tolerance: float,
) -> tuple[Float[Array, "effect subject"], Float[Array, " subject"]]:
    """Return the modes and `compute_log_marginal`, with a warm start. Not differentiable.

    The search starts from the modes of an earlier call, and stops once a step would gain less
    than `tolerance`. With 0 it finds the mode itself.
    """
    integrand = _build_integrand(data, cluster)
    point = _run_newton(integrand, start, tolerance)
    return point.effects + point.newton_step, _integrate(integrand, point, rule, indices)


def sample_effects(
    data: Data,
    cluster: ClusterParameters,
    start: Float[Array, "effect subject"],
    key: PRNGKeyArray,
    candidate_count: int,
    tolerance: float,
    rule: QuadratureRule | None = None,
) -> tuple[Float[Array, "effect subject"], Float[Array, "effect+variance subject"]]:
    """Draw each subject's effects given its data, by resampling among candidates near the mode.

    Returns the modes, as `compute_log_marginal_from` does; and the effects, followed by the
    unnormalized log-probabilities of the outcomes with a subject-specific variance. With a factor,
    the candidates are adapted like the nodes of `rule`.
    """
    structure, integrand = data.structure, _build_integrand(data, cluster)
    point = _run_newton(integrand, start, tolerance)
    z, node_map = jax.random.normal(key, start.shape), None
    if rule is not None and data.factor is not None:
        node_map = _adapt_nodes(integrand, point, rule, jnp.arange(start.shape[1]))

    def try_candidate(k: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        shape = (structure.non_gaussian_count + 1, z.shape[1])
        uniform = jax.random.uniform(jax.random.fold_in(key, k), shape, minval=2.0**-53)
        candidate, log_weight = _map_to_logistic(uniform[1:], _RANDOM_SCALE)
        if node_map is not None:
            candidate, log_weight = node_map.apply(candidate, log_weight)
        log_weight += _compute_excess(integrand, point, candidate)
        score = log_weight - jnp.log(-jnp.log(uniform[0]))  # Gumbel-max sampling
        return jnp.fmax(score, best[0]), jnp.where(score > best[0], candidate, best[1])

    if size := structure.non_gaussian_count:
        first = jnp.full(z.shape[1], -jnp.inf), z[-size:]
        z = z.at[-size:].set(lax.fori_loop(0, candidate_count, try_candidate, first)[1])
    mode = point.effects + point.newton_step
    effects = mode + point.unwhiten(z)
    log_prob = evaluate_non_gaussian(integrand.data, compute_predictors(integrand.data, effects))
    effects = effects[np.argsort(structure.effect_order)]
    return mode, jnp.vstack([effects, log_prob[structure.subject_variance_outcomes]])


def _integrate(
    integrand: _Integrand, point: _Expansion, rule: QuadratureRule, indices: Int[Array, " subject"]
) -> Float[Array, " subject"]:
    laplace = point.value + point.gain / 2 + compute_log_det(point.root)
    laplace += _compute_normalizer(integrand)
    if not (size := integrand.data.structure.non_gaussian_count):
        return laplace
    get_node = _build_node_lookup(rule, size, indices)
    if point.factor is not None:
        node_map = _adapt_nodes(integrand, point, rule, indices)
        return laplace + _sum_nodes(integrand, point, get_node, rule.node_count, node_map)[0]

    @jax.checkpoint
    def add_node(k: Array, sums: Array) -> Array:
        z, log_weight = get_node(k)
        # No term overflows, because h is almost maximal at the point.
        log_term = log_weight + _compute_excess(integrand, point, z)
        return sums + jnp.exp(jnp.stack([log_term, log_weight]))

    start = jnp.full((2, len(indices)), 1e-100)
    total, weight_sum = lax.fori_loop(0, rule.node_count, add_node, start)
    return laplace + jnp.log(total / weight_sum)


def _build_node_lookup(
    rule: QuadratureRule, size: int, indices: Int[Array, " subject"]
) -> Callable[[Array], tuple[Float[Array, "dim subject"], Float[Array, " subject"]]]:
    """Return a function from an index to each subject's node and log weight."""
    shifts = np.random.default_rng(0).random((size, 1)) * indices % 1
    nodes, log_weights = jnp.asarray(rule.nodes), jnp.asarray(rule.log_weights)

    def shift_node(node: Array, _: Array) -> tuple[Array, Array]:
        return _map_to_logistic((node[:, None] + shifts) % 1, _LATTICE_SCALE)

    def repeat_node(node: Array, log_weight: Array) -> tuple[Array, Array]:
        return jnp.broadcast_to(node[:, None], shifts.shape), jnp.full(len(indices), log_weight)

    return lambda k: lax.cond(rule.is_lattice, shift_node, repeat_node, nodes[k], log_weights[k])


def _sum_nodes(
    integrand: _Integrand,
    point: _Expansion,
    get_node: Callable[[Array], tuple[Array, Array]],
    node_count: Int[Array, ""] | int,
    node_map: _NodeMap,
) -> tuple[Array, Float[Array, "dim subject"], Float[Array, "dim dim subject"]]:
    """Return log E exp excess, and the first two moments of the nodes under exp h.

    The sums are relative to the largest term so far, since a factor can have a second mode.
    """

    @jax.checkpoint
    def add_node(k: Array, carry: tuple) -> tuple:
        largest, weight_sum, sums = carry
        node, log_weight = get_node(k)
        z, log_term = node_map.apply(node, log_weight)
        log_term = jnp.maximum(log_term + _compute_excess(integrand, point, z), _LOG_ZERO)
        scale = lax.stop_gradient(jnp.maximum(largest, log_term))
        old, new = jnp.exp(largest - scale), jnp.exp(log_term - scale)
        powers = jnp.ones(()), node, node[:, None] * node
        sums = [old * x + new * power for x, power in zip(sums, powers, strict=True)]
        return scale, weight_sum + jnp.exp(log_weight), sums

    sums = [jnp.zeros_like(x) for x in (point.value, node_map.mean, node_map.root)]
    largest, weight_sum, (mass, first, second) = lax.fori_loop(
        0, node_count, add_node, (sums[0] + _LOG_ZERO, sums[0], sums)
    )
    return largest + jnp.log(mass / weight_sum), first / mass, second / mass


def _adapt_nodes(
    integrand: _Integrand, point: _Expansion, rule: QuadratureRule, indices: Int[Array, " subject"]
) -> _NodeMap:
    """Centre the nodes on `point`, and match the moments of exp h `adaptation_count` times.

    The integral does not depend on this map, which therefore needs no gradient.
    """
    size = integrand.data.structure.non_gaussian_count
    integrand, point = lax.stop_gradient((integrand, point))
    get_node, identity = _build_node_lookup(rule, size, indices), jnp.eye(size)[..., None]

    def match_moments(_: Array, old: _NodeMap) -> _NodeMap:
        _, mean, second = _sum_nodes(integrand, point, get_node, rule.node_count, old)
        covariance = second - mean[:, None] * mean
        covariance += _MIN_VARIANCE_RATIO * (identity - covariance)
        root = dot(invert_cholesky(covariance)[:, :, None], covariance, -3)  # L' = L⁻¹ L L'
        return _NodeMap(
            old.mean + multiply_transposed_matrix_vector(old.root, mean),
            dot(root[:, :, None], old.root, -3),
            old.log_jacobian + compute_log_det(root),
        )

    # At a kink of the factor, the peak of the expansion is far from the mode.
    zeros = jnp.zeros_like(point.value)
    start = _NodeMap(-point.peak[-size:], identity + zeros, zeros)
    if rule.adaptation_count is None:
        return start
    return lax.fori_loop(0, rule.adaptation_count, match_moments, start)


def _build_integrand(data: Data, cluster: ClusterParameters) -> _Integrand:
    structure, n = data.structure, data.counts.shape[1]
    vectors = jnp.broadcast_to(cluster.coefficients, (structure.coefficient_count, n))
    offsets = compute_predictors(data, jnp.pad(vectors, ((0, structure.effect_count), (0, 0))))
    inner, stacks = structure.effects_structure, []
    for stack, rows, offset in zip(inner.stacks, data.stacks, prevent_fusion(offsets), strict=True):
        outcomes = [structure.outcomes[k] for k in stack.outcomes]
        first = [len(x.coefficients + x.cutpoints) for x in outcomes]
        columns = np.arange(stack.columns.shape[1])[:, None] + first
        columns = np.minimum(columns, len(rows.design) - 1)
        design = jnp.asarray(rows.design)[columns, :, np.arange(len(first))].swapaxes(1, 2)
        stacks.append(rows._replace(design=design, offset=offset))
    order = structure.effect_order
    if data.factor is not None:
        reordered = Partial(lambda factor, b: factor(b[np.argsort(order)]), data.factor)
        data = data._replace(factor=reordered)
    return _Integrand(
        prevent_fusion(data._replace(structure=inner, stacks=tuple(stacks))),
        jnp.broadcast_to(cluster.precision, data.counts.shape),
        jnp.exp(cluster.coefficients[structure.log_nu_indices]),
        cluster.random_precision[order][:, order],
    )


def _expand(integrand: _Integrand, effects: Float[Array, "effect subject"]) -> _Expansion:
    data, precision, _, prior = integrand
    structure, etas = data.structure, compute_predictors(data, effects)
    log_prob, score = likelihood.evaluate_predictors(data, etas)
    if len(outcomes := structure.subject_variance_outcomes):
        # The expected precision gives the exact slope, and a curvature that is never negative.
        shape, rate = subject_variance.compute_posterior(*_get_variance_inputs(integrand, log_prob))
        precision = precision.at[outcomes].set(precision[outcomes] * shape / rate)
    weights = take(precision, structure.outcome_indices)
    score = score * weights
    pairs = likelihood.compute_curvature(data, etas)
    hessian = likelihood.gather_block(structure, pairs, slice(None), slice(None)) * weights
    prior_gradient = multiply_matrix_vector(prior, effects)
    terms = _compute_terms(integrand, log_prob)
    value = sum_short_axis(terms, 0) - dot(effects, prior_gradient, -2) / 2
    gradient, matrix, factor = score - prior_gradient, hessian + prior, None
    if data.factor is not None:
        factor = _expand_factor(data.factor, effects, matrix)
        gradient, matrix = gradient + factor.score, matrix + factor.curvature
    root = invert_cholesky(matrix)
    peak = multiply_matrix_vector(root, gradient)
    return _Expansion(effects, value, gradient, root, peak, terms, score, hessian, factor)


def _expand_factor(
    factor: Callable[[Array], Array],
    effects: Float[Array, "effect subject"],
    other_curvature: Float[Array, "effect effect subject"],
) -> _FactorExpansion:
    """Differentiate a factor twice, and leave out derivatives that would give no finite peak."""
    # Subjects are independent, so one direction gives a row of every subject's Hessian.
    score, jvp = jax.linearize(jax.grad(lambda b: factor(b).sum()), effects)
    curvature = -jax.vmap(jvp)(jnp.eye(len(effects))[..., None] + jnp.zeros_like(effects))
    remainder = lax.stop_gradient(curvature + _MAX_CANCELLED_CURVATURE * other_curvature)
    is_definite = jnp.isfinite(compute_log_det(invert_cholesky(remainder)))
    return _FactorExpansion(
        jnp.fmax(factor(effects), _LOG_ZERO),
        jnp.where(jnp.isfinite(score), score, 0),
        jnp.where(is_definite, curvature, 0),
    )


def _get_variance_inputs(
    integrand: _Integrand, log_prob: Array
) -> tuple[Array, Array, Array, Array]:
    """Return the arguments of the functions in `subject_variance`."""
    data, outcomes = integrand.data, integrand.data.structure.subject_variance_outcomes
    return log_prob[outcomes], data.counts[outcomes], integrand.precision[outcomes], integrand.nu


def _compute_terms(integrand: _Integrand, log_prob: Array) -> Float[Array, "outcome subject"]:
    """Return the term of each outcome's log-likelihood that depends on the effects."""
    terms = subject_variance.compute_residual_term(*_get_variance_inputs(integrand, log_prob))
    outcomes = integrand.data.structure.subject_variance_outcomes
    return (integrand.precision * log_prob).at[outcomes].set(terms)


def _compute_normalizer(integrand: _Integrand) -> Float[Array, " subject"]:
    """Return the terms of h that are constant in the effects."""
    data = integrand.data
    inputs = _get_variance_inputs(integrand, jnp.zeros_like(data.counts))
    terms = subject_variance.compute_log_likelihood(*inputs)
    constants = data.counts * jnp.log(integrand.precision) / 2
    constants = constants.at[data.structure.subject_variance_outcomes].set(terms)
    return sum_short_axis(constants, 0) - compute_log_det(invert_cholesky(integrand.prior))


class _NewtonState(NamedTuple):
    step_count: Int[Array, ""] | int
    latest: _Expansion
    best: Float[Array, "effect subject"]
    value: Float[Array, " subject"]  # at `best`
    step: Float[Array, "effect subject"]  # to try next; 0 for a subject that has finished
    is_last: Bool[Array, " subject"]  # whether `step` is the last
    is_done: Bool[Array, " subject"]


def _run_newton(
    integrand: _Integrand, start: Float[Array, "effect subject"], tolerance: float
) -> _Expansion:
    """Run Newton's method. Each subject shortens its step until h increases.

    `start` counts as a step from 0, so it is shortened too if the likelihood vanishes there.
    """
    if not len(start):
        return _expand(integrand, start)

    def take_step(state: _NewtonState) -> _NewtonState:
        point = _expand(integrand, state.best + state.step)
        gain, value = point.gain, point.objective
        # Close to the mode, rounding hides the gain in `value`.
        is_better = ((value >= state.value) | (gain < 1e-3)) & jnp.isfinite(gain + value)
        is_stalled = ~is_better & ~(dot(state.step, state.step, -2) > 1e-20)
        is_done = state.is_done | is_stalled | is_better & (state.is_last | (gain < tolerance))
        step = jnp.where(is_better, point.newton_step, state.step / 4)
        return _NewtonState(
            state.step_count + 1,
            point,
            jnp.where(is_better, point.effects, state.best),
            jnp.where(is_better, value, state.value),
            jnp.where(is_done | (state.step_count >= _MAX_STEPS), 0, step),
            is_better & (gain < _MODE_TOLERANCE) | (state.step_count >= _MAX_STEPS),
            is_done,
        )

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(_expand, integrand, start))
    false = jnp.zeros(start.shape[1], bool)
    start = jnp.nan_to_num(start, posinf=0, neginf=0)
    first = _NewtonState(0, zeros, zeros.effects, zeros.value - jnp.inf, start, false, false)
    return lax.while_loop(lambda state: ~state.is_done.all(), take_step, first).latest


def _find_mode(integrand: _Integrand) -> Float[Array, "effect subject"]:
    """Find the mode, with the derivative of the implicit function theorem.

    That is the derivative of a Newton step from the mode. Unlike a `custom_jvp`, it allows a factor
    that closes over traced values.
    """
    data = integrand.data
    zeros = jnp.zeros((data.structure.effect_count, data.counts.shape[1]))
    point = _run_newton(lax.stop_gradient(integrand), zeros, _MODE_TOLERANCE)
    # A search that ends at a kink has a gain left that no step can realise.
    mode = point.effects + jnp.where(point.gain < _MODE_TOLERANCE, point.newton_step, 0)
    point = _expand(integrand, mode := lax.stop_gradient(mode))
    root = invert_cholesky(lax.stop_gradient(_compute_curvature(integrand, point)))
    change = point.gradient - lax.stop_gradient(point.gradient)
    return mode + multiply_transposed_matrix_vector(root, multiply_matrix_vector(root, change))


def _compute_curvature(
    integrand: _Integrand, point: _Expansion
) -> Float[Array, "effect effect subject"]:
    """Return −h'', which `_expand` overstates where a subject's precision depends on b."""
    data, result = integrand.data, point.curvature + integrand.prior
    result += 0 if point.factor is None else point.factor.curvature
    for outcome, nu in zip(data.structure.subject_variance_outcomes, integrand.nu, strict=True):
        score = point.score * (data.structure.outcome_indices == outcome)[:, None]
        result -= score[:, None] * score * 2 / (nu + data.counts[outcome])
    return result


def _compute_excess(
    integrand: _Integrand, point: _Expansion, z: Float[Array, "dim subject"]
) -> Float[Array, " subject"]:
    data, tail = integrand.data, slice(-len(z), None)
    outcomes = data.structure.non_gaussian_outcomes
    shift = multiply_transposed_matrix_vector(point.root[tail, tail], point.peak[tail] + z)
    shift = prevent_fusion(shift)

    def compute_slope(x: _Expansion | _FactorExpansion) -> Array:
        return x.score[tail] - multiply_matrix_vector(x.curvature[tail, tail], shift) / 2

    etas = compute_predictors(data, effects := point.effects.at[tail].add(shift))
    change = _compute_terms(integrand, evaluate_non_gaussian(data, etas)) - point.outcome_terms
    # A factor can put a Gaussian outcome's effects in `tail`, but their expansion stays exact.
    slope = compute_slope(point) * np.isin(data.structure.outcome_indices[tail], outcomes)[:, None]
    excess = sum_short_axis(change[outcomes], 0) - dot(slope, shift, -2)
    if point.factor is not None:  # `point.value` excludes the factor
        slope = compute_slope(point.factor)
        excess += _evaluate_factor(data, effects, point.effects) - dot(slope, shift, -2)
    return jnp.where(jnp.isnan(excess), -jnp.inf, excess)


def _evaluate_factor(
    data: Data, effects: Float[Array, "effect subject"], fallback: Float[Array, "effect subject"]
) -> Float[Array, " subject"]:
    """Return the factor, with a gradient that stays finite where the factor underflows to -inf."""
    assert data.factor is not None
    is_finite = jnp.isfinite(data.factor(lax.stop_gradient(effects)))
    return jnp.where(is_finite, data.factor(jnp.where(is_finite, effects, fallback)), -jnp.inf)


def _map_to_logistic(
    uniform: Float[Array, "dim n"], scale: float
) -> tuple[Array, Float[Array, " n"]]:
    """Return a logistic variate, whose tails cover the integrand's, and its log weight."""
    uniform = jnp.clip(uniform, 1e-12, 1 - 1e-12)
    z = scale * jnp.log(uniform / (1 - uniform))
    return z, -dot(z, z, -2) / 2 - jnp.log(jnp.prod(4 * uniform * (1 - uniform), 0))
