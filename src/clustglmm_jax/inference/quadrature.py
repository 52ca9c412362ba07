"""Integrate the random effects of many subjects under many draws, to a stated accuracy."""

import functools
import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy.special import logsumexp, roots_hermitenorm

from clustglmm_jax._arrays import select_evenly_spaced_indices
from clustglmm_jax._jax.variates import GENERATOR
from clustglmm_jax._validation import validate_integer
from clustglmm_jax.inference.quadrature_batches import PairBatcher, Pairs
from clustglmm_jax.models.likelihood import Data
from clustglmm_jax.models.marginal import (
    ClusterParameters,
    QuadratureRule,
    compute_log_marginal_from,
    sample_effects,
)
from clustglmm_jax.models.parameters import Draws

LogJoint = Float[np.ndarray, "draw cluster subject"]
_LogMarginals = Float[np.ndarray, "draw subject"]

_TOLERANCE = 0.05  # for the total log-likelihood
_NODE_COUNTS = (1, 3, 4, 6, 8, 11, 16, 22, 32, 48, 72, 110, 160, 240)
_MAX_GRID_SIZE, _MAX_PRECISE_GRID_SIZE, _MAX_AVERAGED_GRID_SIZE = 2**20, 1024, 128
_MIN_LATTICE_SIZE, _MAX_LATTICE_SIZE = 32, 2**16
# The error of a lattice is independent between draws. An error with SD s in the total then biases
# means over draws, such as LOO's, by at most s².
_MAX_ERROR_SD = 0.2
_PILOT_SUBJECT_COUNT, _PILOT_DRAW_COUNT = 512, 3
_NEGLIGIBLE_WEIGHT = 1e-22  # a component with less weight is skipped
_MAX_PAIRS_PER_SLICE = 2**21
# Tolerances of the search for a mode, as twice the log-density that is left to gain: to screen out
# negligible clusters, to center nodes, and for the values that define a rule.
_SCREENING_TOLERANCE, _CENTERING_TOLERANCE, _EXACT_TOLERANCE = 0.3, 0.01, 0.0


def build_grid_rule(node_counts: Sequence[int]) -> QuadratureRule:
    """Return the product of Gauss-Hermite rules with the given numbers of nodes."""
    nodes, log_weights = np.zeros((1, 0)), np.zeros(1)
    for count in node_counts:
        points, weights = roots_hermitenorm(count)
        points, weights = points[weights > 0], weights[weights > 0] / weights.sum()
        nodes = np.column_stack([nodes.repeat(len(points), 0), np.tile(points, len(nodes))])
        log_weights = np.add.outer(log_weights, np.log(weights)).ravel()
    return _pad_rule(nodes, log_weights, len(nodes) * (len(nodes) > 1), is_lattice=False)


def build_lattice_rule(dimension: int, point_count: int, seed: int = 0) -> QuadratureRule:
    """Return a randomly shifted rank-1 lattice.

    The weighted integrand vanishes at the faces of the cube, and for such periodic functions a
    lattice needs about half as many points as Sobol's sequence.
    """
    nodes = np.outer(range(point_count), _find_generating_vector(dimension, point_count))
    nodes = (nodes / point_count + np.random.default_rng(seed).random(dimension)) % 1
    return _pad_rule(nodes, np.zeros(point_count), point_count, is_lattice=True)


def get_sampling_rule(rule: QuadratureRule) -> QuadratureRule:
    """Return a rule for drawing labels, where each subject's error counts and not the total."""
    return build_lattice_rule(rule.nodes.shape[1], _MIN_LATTICE_SIZE) if rule.is_lattice else rule


@functools.cache
def _find_generating_vector(dimension: int, point_count: int) -> list[int]:
    """Choose one component at a time, for the least worst-case error (Sloan and Reztsov 2002)."""
    coprime = np.flatnonzero(np.gcd(np.arange(point_count // 2), point_count) == 1)
    candidates = np.random.default_rng(0).permutation(coprime)[:64]
    x = np.outer(candidates, range(point_count)) % point_count / point_count
    factors, product, vector = 2 * (x**2 - x + 1 / 6) + 1, np.ones(point_count), []
    for _ in range(dimension):
        best = (factors @ product).argmin()
        product *= factors[best]
        vector.append(int(candidates[best]))
    return vector


def _pad_rule(
    nodes: np.ndarray, log_weights: np.ndarray, count: int, *, is_lattice: bool
) -> QuadratureRule:
    """Pad to one of three shapes, so that rules of many sizes share one program."""
    capacity = next(x for x in (2**12, _MAX_LATTICE_SIZE, _MAX_GRID_SIZE) if x >= len(nodes))
    padding = (0, capacity - len(nodes))
    return QuadratureRule(
        np.pad(nodes, (padding, (0, 0))), np.pad(log_weights, padding), count, is_lattice
    )


class _Integrals(NamedTuple):
    """The integrals of some subjects, with draws last, in the order that `Pairs` requires."""

    log_joint: Float[np.ndarray, "cluster subject draw"]  # less the constants
    mask: Bool[np.ndarray, "cluster subject draw"]  # False where a pair was skipped
    modes: Float[np.ndarray, "effect pair"]  # where `mask` is True


@dataclass(frozen=True)
class Quadrature:
    """The subjects of a data set, under draws that have one leading axis."""

    data: Data
    constants: Float[np.ndarray, " subject"]  # that normalize each log-likelihood

    @cached_property
    def _batcher(self) -> PairBatcher:
        return PairBatcher(self.data)

    @property
    def _dimension(self) -> int:
        return self.data.structure.non_gaussian_count

    def build_fixed_rule(self, nodes: int) -> QuadratureRule:
        nodes = validate_integer("nodes", nodes, 1)
        if (size := nodes**self._dimension) > _MAX_GRID_SIZE or nodes > 1000:
            raise ValueError(
                f"nodes={nodes} in {self._dimension} dimensions is a grid of {size:,} points. "
                f"The limits are {_MAX_GRID_SIZE:,} points and 1,000 nodes. Lower nodes=, "
                "or leave it out to get a rule that suits the model."
            )
        return build_grid_rule([nodes] * self._dimension)

    def choose_rule(self, draws: Draws, *, precise: bool = False) -> QuadratureRule:
        """Refine a grid, effect by effect, until finer ones agree; use a lattice if it is too big.

        The total is accurate in each draw if `precise`, and otherwise on average over draws.
        The trials use a few draws and at most `_PILOT_SUBJECT_COUNT` subjects, scaled up to all.
        """
        subject_count, dimension = len(self.constants), self._dimension
        if not (subject_count and dimension):
            return self.build_fixed_rule(1)
        draws = draws.select_draws(
            select_evenly_spaced_indices(len(draws.weights), _PILOT_DRAW_COUNT)
        )
        subjects = select_evenly_spaced_indices(subject_count, _PILOT_SUBJECT_COUNT)
        laplace = self._integrate(draws, self.build_fixed_rule(1), subjects, _SCREENING_TOLERANCE)

        def compute_marginals(rule: QuadratureRule) -> _LogMarginals:
            return logsumexp(self._refine_integrals(draws, rule, subjects, laplace), axis=0).T

        @functools.cache
        def evaluate_grid(*levels: int) -> _LogMarginals:
            return compute_marginals(build_grid_rule(_get_node_counts(levels)))

        def estimate_sd(change: _LogMarginals) -> Float[np.ndarray, " draw"]:
            return np.sqrt(subject_count * np.mean(np.nan_to_num(change) ** 2, axis=1))

        def estimate_error(change: _LogMarginals) -> float:
            return max(subject_count * abs(np.nan_to_num(change).mean(1)) + estimate_sd(change))

        levels = np.zeros(dimension, int)
        limit = _MAX_PRECISE_GRID_SIZE if precise else _MAX_AVERAGED_GRID_SIZE
        while levels.max() + 2 < len(_NODE_COUNTS) and math.prod(_get_node_counts(levels)) <= limit:
            # Two levels finer, because adjacent rules can agree by chance.
            finer = [evaluate_grid(*x) for x in levels + 2 * np.eye(dimension, dtype=int)]
            errors = np.array([estimate_error(x - evaluate_grid(*levels)) for x in finer])
            if errors.sum() < _TOLERANCE:
                return build_grid_rule(_get_node_counts(levels))
            levels += errors >= max(errors.max() / 10, _TOLERANCE / dimension)

        count, target = (256, 0.6 * _TOLERANCE) if precise else (_MIN_LATTICE_SIZE, _MAX_ERROR_SD)
        while True:
            rules = [build_lattice_rule(dimension, count, seed) for seed in (0, 1)]
            change = compute_marginals(rules[0]) - compute_marginals(rules[1])
            error = estimate_sd(change).mean() / math.sqrt(2)
            if error < target or count == _MAX_LATTICE_SIZE:
                break
            count = min(int(count * np.clip(error / target, 1.25, 4)), _MAX_LATTICE_SIZE)
        if error > max(target, _TOLERANCE):
            warnings.warn(
                f"Even with {count} points, the total log-likelihood has a standard error of "
                f"{error:.2f}. Smaller differences between models mean nothing.",
                stacklevel=4,
            )
        return rules[0]

    def compute_log_joint(
        self,
        draws: Draws,
        rule: QuadratureRule,
        *,
        refine_all: bool,
        subject_slice: slice = slice(None),
    ) -> LogJoint:
        """Return ``log w_g + log p(y_i | g)``, with all constants, for a slice of the subjects.

        Unless `refine_all`, a cluster with negligible probability for a subject keeps a coarse
        Laplace approximation, which changes neither sums nor probabilities.
        """
        subjects = np.arange(*subject_slice.indices(len(self.constants)))
        if refine_all and self._dimension:
            values = self._integrate(draws, rule, subjects, _EXACT_TOLERANCE).log_joint
        elif self._dimension:
            laplace = self._integrate(
                draws, self.build_fixed_rule(1), subjects, _SCREENING_TOLERANCE
            )
            values = self._refine_integrals(draws, rule, subjects, laplace)
        else:
            values = self._integrate(draws, rule, subjects, _SCREENING_TOLERANCE).log_joint
        return values.transpose(2, 0, 1) + self.constants[subject_slice]

    def find_modes(self, draws: Draws) -> Float[np.ndarray, "draw cluster subject effect"]:
        """Return the mode of each subject's standardized effects, in the order `effect_order`."""
        subjects, rule = np.arange(len(self.constants)), self.build_fixed_rule(1)
        modes = np.zeros((*draws.weights.shape, len(subjects), self.data.structure.effect_count))
        for subject_slice in self.split_subjects(draws):
            integrals = self._integrate(draws, rule, subjects[subject_slice], _CENTERING_TOLERANCE)
            modes.transpose(1, 2, 0, 3)[:, subject_slice][integrals.mask] = integrals.modes.T
        return modes

    def split_subjects(self, draws: Draws) -> list[slice]:
        """Return slices of the subjects that bound the memory of one `LogJoint`."""
        step = max(_MAX_PAIRS_PER_SLICE // draws.weights.size, 1)
        return [slice(k, k + step) for k in range(0, len(self.constants), step)]

    def sample_effects(
        self,
        rng: np.random.Generator,
        draws: Draws,
        rule: QuadratureRule,
        clusters: Int[np.ndarray, "draw subject"],
    ) -> tuple[Float[np.ndarray, "effect draw subject"], Float[np.ndarray, "outcome draw subject"]]:
        """Draw each subject's standardized effects, given its rows and its cluster in each draw.

        Also return the unnormalized log-likelihoods there: 0 unless the variance is by subject.
        """
        # A large rule indicates a less normal distribution.
        candidate_count = 64 if rule.is_lattice or rule.node_count > 32 else 32
        structure, components = self.data.structure, np.arange(draws.weights.shape[1])
        values = np.zeros(
            (structure.effect_count + len(structure.subject_variance_outcomes), *clusters.shape)
        )
        for subjects in self.split_subjects(draws):
            cluster, offset, draw = np.nonzero(clusters.T[subjects] == components[:, None, None])
            pairs = Pairs(cluster, subjects.start + offset, draw)
            options = rng.integers(2**32, dtype=np.uint32), candidate_count
            _, samples = self._batcher.map_pairs(_sample_batch, options, draws, pairs)
            values[:, draw, pairs.subject] = samples
        log_likelihoods = np.zeros((len(structure.outcomes), *clusters.shape))
        log_likelihoods[structure.subject_variance_outcomes] = values[structure.effect_count :]
        return values[: structure.effect_count], log_likelihoods

    def _refine_integrals(
        self, draws: Draws, rule: QuadratureRule, subjects: np.ndarray, laplace: _Integrals
    ) -> Float[np.ndarray, "cluster subject draw"]:
        """Apply `rule` where `laplace` gives the cluster a probability that is not negligible."""
        log_threshold = math.log(min(1e-4, 0.1 / len(self.constants)))
        mask = laplace.log_joint > laplace.log_joint.max(0) + log_threshold
        starts = laplace.modes.compress(mask[laplace.mask], axis=1)
        tolerance = _CENTERING_TOLERANCE if rule.node_count else _EXACT_TOLERANCE
        refined = self._integrate(draws, rule, subjects, tolerance, mask, starts)
        return np.where(mask, refined.log_joint, laplace.log_joint)

    def _integrate(
        self,
        draws: Draws,
        rule: QuadratureRule,
        subjects: np.ndarray,
        tolerance: float,
        mask: Bool[np.ndarray, "cluster subject draw"] | None = None,
        starts: np.ndarray | None = None,
    ) -> _Integrals:
        if mask is None:
            mask = (draws.weights.T > _NEGLIGIBLE_WEIGHT)[:, None].repeat(len(subjects), 1)
        log_joint = np.full(mask.shape, -np.inf)
        cluster, index, draw = np.nonzero(mask)
        modes = np.zeros((self.data.structure.effect_count, 0))
        if len(draw):
            pairs, options = Pairs(cluster, subjects[index], draw), (rule, tolerance)
            modes, values = self._batcher.map_pairs(_integrate_batch, options, draws, pairs, starts)
            log_joint[mask] = np.fmax(values, -np.inf) + np.log(draws.weights[draw, cluster])
        return _Integrals(log_joint, mask, modes)


def _integrate_batch(
    data: Data,
    cluster: ClusterParameters,
    start: Array,
    subjects: Array,
    step_id: Array,
    options: Any,
) -> tuple[Array, Array]:
    positions = subjects + 7919 * step_id  # so that a lattice also shifts in each draw
    return compute_log_marginal_from(data, cluster, start, positions, *options)


def _sample_batch(
    data: Data, cluster: ClusterParameters, start: Array, _: Array, step_id: Array, options: Any
) -> tuple[Array, Array]:
    seed, candidate_count = options
    key = jax.random.wrap_key_data(jnp.array([seed, step_id], np.uint32), impl=GENERATOR)
    return sample_effects(data, cluster, start, key, candidate_count, _CENTERING_TOLERANCE)


def _get_node_counts(levels: Iterable[int]) -> list[int]:
    return [_NODE_COUNTS[level] for level in levels]
