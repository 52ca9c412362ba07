"""Convert the links to an enclosing model (offsets, logits, factor) to the sampler's arrays."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, ArrayLike, Bool, Float, Int
from numpyro.ops.provenance import eval_provenance
from optax.assignment import hungarian_algorithm

from clustglmm_jax._jax.linalg import AnyArray
from clustglmm_jax._validation import validate_choices
from clustglmm_jax.design.dataset import PreparedDataset
from clustglmm_jax.inference.tuning import Surrogate
from clustglmm_jax.models.likelihood import (
    Data,
    compute_curvature,
    compute_predictors,
    evaluate_predictors,
)
from clustglmm_jax.numpyro_interface.checks import (
    SiteDeclarationGuard,
    check_logits,
    raise_if_partly_nan,
)

_MIN_LABEL_SCORE = -20.0  # of one subject, relative to its best label; the sums stay finite


class SubjectVariables(NamedTuple):
    """Each subject's latent variables, in the order of `Mixture.ids` and on the data's scale.

    Attributes
    ----------
    labels
        The cluster, counted from 0 so that it can index an array.
    effects
        The random effects, by names such as ``"y:Intercept"``.
    coefficients
        The coefficients of the subject's cluster and the shared ones, by names such as ``"y:age"``,
        or ``"y[level]:age"`` for a categorical outcome.
    """

    labels: Int[Array, " subject"]
    effects: dict[str, Float[Array, " subject"]]
    coefficients: dict[str, Float[Array, " subject"]]


Factor = Callable[[SubjectVariables], Float[Array, " subject"]]


@dataclass(frozen=True, eq=False)
class ModelCoupling:
    """Converts between the user's labels, scale and row order and those of the sampler."""

    dataset: PreparedDataset
    components: Int[AnyArray, " component"]  # the sampler's index for each user label

    @property
    def ids(self) -> pd.Index:
        return self.dataset.layout.ids[self.dataset.layout.observed]

    def match_known_labels(
        self, logits: ArrayLike | None, probabilities: Float[np.ndarray, "subject cluster"]
    ) -> Self:
        """Renumber the pilot's clusters, if fewer of their members then have a logit of -inf.

        No chain could do so later, since it would have to move all subjects at once.
        """
        if logits is None:
            return self
        order = _match_clusters(jnp.isneginf(self._validate_logits(logits)), probabilities)
        return replace(self, components=jnp.asarray(self.components)[order])

    def score_labels(
        self, data: Data, vectors: Float[Array, "position subject"], probabilities: np.ndarray
    ) -> Float[Array, "label cluster"]:
        """Sum the links' log-density over each of the pilot's clusters, if it had each label."""
        if self.dataset.sparse:  # whose labels have no fixed meaning
            return jnp.zeros((0, 0))
        scores = jnp.zeros((len(self.components), vectors.shape[1]))
        if data.log_odds is not None:
            scores += data.log_odds
        if data.factor is not None:
            labels = jnp.indices(scores.shape)[0]
            scores += jax.vmap(data.factor, (0, None))(labels, vectors)
        scores = jnp.fmax(scores - scores.max(0), _MIN_LABEL_SCORE)
        return scores[self.components, : len(self.ids)] @ probabilities

    def find_factor_effects(self, factor: Factor) -> tuple[int, ...]:
        """Return the indices of the standardized effects that `factor` depends on."""
        design, data = self.dataset.design, self.dataset.layout.data
        zeros = jnp.zeros((data.structure.size, data.counts.shape[1]))
        subjects = self.build_subjects(zeros[0].astype(int), zeros)
        with SiteDeclarationGuard():
            names = eval_provenance(
                lambda **effects: jnp.asarray(factor(subjects._replace(effects=effects))),
                **subjects.effects,
            )
        is_read = np.array([name in names for name in design.effect_names], bool)
        return tuple(np.flatnonzero(design.effect_map[is_read].any(0)).tolist())

    def build_data(
        self,
        offsets: Mapping[str, ArrayLike] | None,
        logits: ArrayLike | None,
        factor: Factor | None,
    ) -> Data:
        """Return the mixture's data with the enclosing model's links applied."""
        data = jax.tree.map(jnp.asarray, self.dataset.layout.data)
        if not isinstance(offsets, Mapping | None):
            raise ValueError("offsets must be a dict by outcome, such as {'y': values}.")
        if offsets:
            validate_choices("The keys of offsets", offsets.keys(), self.dataset.design.names)
            data = data._replace(stacks=self._add_offsets(data, offsets))
        if logits is not None:
            log_odds = jax.nn.log_softmax(self._validate_logits(logits))
            data = data._replace(
                log_odds=self._pad_subjects(log_odds.T[jnp.argsort(self.components)])
            )
        if factor is not None:
            if not callable(factor):
                raise ValueError("factor must be a function of the subjects' labels and effects.")

            def evaluate_factor(labels: Array, vectors: Array) -> Array:
                with SiteDeclarationGuard():
                    values = factor(self.build_subjects(labels, vectors))
                return self._pad_subjects(
                    _align_rows("factor's result", values, self.ids, "mixture.ids")
                )

            data = data._replace(factor=jax.tree_util.Partial(evaluate_factor))
        return data

    def build_subjects(
        self, labels: Array, vectors: Float[Array, "position subject"]
    ) -> SubjectVariables:
        design, layout = self.dataset.design, self.dataset.layout
        structure, subject_count = layout.data.structure, layout.subject_count
        vectors = vectors[:, :subject_count]
        coefficients: dict[str, Array] = {}
        for regression, slots in zip(design.regressions, structure.outcomes, strict=True):
            origin, matrix = regression.coefficient_map
            values = (
                origin[:, None]
                + matrix @ vectors[np.array(slots.coefficients + slots.cutpoints, int)]
            )
            terms = regression.cluster_terms + regression.fixed.names
            names = regression.qualify_terms(terms, by_level=regression.support == "nominal")
            coefficients |= dict(zip(names, values, strict=False))
        effects = design.effect_map @ vectors[structure.coefficient_count :]
        user_labels = jnp.argsort(self.components)[labels[:subject_count]]
        return SubjectVariables(
            user_labels, dict(zip(design.effect_names, effects, strict=True)), coefficients
        )

    def _validate_logits(self, logits: ArrayLike) -> Float[Array, "subject cluster"]:
        if self.dataset.sparse:
            raise ValueError("logits= replace the weights, so the model needs clusters=K.")
        logits = _align_rows("logits", logits, self.ids, "mixture.ids", len(self.components))
        check_logits(logits, self.ids)
        return logits

    def _pad_subjects(self, x: Float[Array, "... subject"]) -> Array:
        padding_count = self.dataset.layout.padding.subject_count - x.shape[-1]
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, padding_count)])

    def _add_offsets(self, data: Data, offsets: Mapping[str, ArrayLike]) -> tuple:
        stacks, frame = [], self.dataset.frame
        for stack, rows, cells in zip(
            data.structure.stacks, data.stacks, self.dataset.layout.row_indices, strict=True
        ):
            for k, outcome_index in enumerate(stack.outcomes):
                regression = self.dataset.design.regressions[outcome_index]
                if regression.name in offsets:
                    name, offset = f"offsets[{regression.name!r}]", offsets[regression.name]
                    values = _align_rows(name, offset, frame.index, "the data's rows")
                    # A gradient carries NaN to the user's sites even from rows with no outcome.
                    affects_gradient = frame[regression.name].notna().to_numpy() | isinstance(
                        offset, jax.Array
                    )
                    raise_if_partly_nan(
                        name, values[affects_gradient], frame.index[affects_gradient], "rows"
                    )
                    values = jnp.where(
                        rows.weight[k] > 0, values[cells[k]] / regression.scaling.unit, 0
                    )
                    mean_count = len(rows.offset) - len(regression.family.parameters)
                    rows = rows._replace(offset=rows.offset.at[:mean_count, k].add(values))
            stacks.append(rows)
        return tuple(stacks)


@jax.jit
def _match_clusters(
    is_excluded: Bool[Array, "subject label"], probabilities: Float[Array, "subject cluster"]
) -> Int[Array, " label"]:
    """Return the cluster for each label that excludes the fewest subjects. Near ties keep it."""
    conflicts = is_excluded.T.astype(float) @ probabilities
    labels, clusters = hungarian_algorithm(
        conflicts - jnp.eye(len(conflicts)) / (2 * len(conflicts))
    )
    return clusters[jnp.argsort(labels)]


@jax.jit
def shift_surrogate(surrogate: Surrogate, old: Data, new: Data) -> Surrogate:
    """Adjust `surrogate` to the offsets of `new`, to first order, which is exact if Gaussian."""
    structure = old.structure
    etas = compute_predictors(old, surrogate.center)
    changes = [b.offset - a.offset for a, b in zip(old.stacks, new.stacks, strict=True)]
    _, change = jax.jvp(lambda etas: evaluate_predictors(old, etas).score, (etas,), (changes,))
    # The surrogate's curvature is not the one at its center, and the change must match it.
    first, second = structure.pairs
    traces = (structure.outcome_indices[:, None] == structure.outcome_indices[first]) & (
        first == second
    )
    ratio = (traces @ surrogate.curvature + 1e-12) / (traces @ compute_curvature(old, etas) + 1e-12)
    constant = evaluate_predictors(new, [rows.offset for rows in new.stacks]).unnormalized_log_prob
    return surrogate._replace(
        constant=jnp.where(structure.has_sigma[:, None], constant, surrogate.constant),
        linear=surrogate.linear + ratio * change,
    )


def _align_rows(
    name: str, values: Any, index: pd.Index, index_name: str, *column_shape: int
) -> Array:
    """Align `values` with `index`: by label for pandas objects, and otherwise by position."""
    if isinstance(values, pd.Series | pd.DataFrame):
        if not values.index.equals(index):
            if not (index.is_unique and values.index.is_unique and index.isin(values.index).all()):
                raise ValueError(
                    f"The index of {name} cannot be matched one to one with {index_name}. If it "
                    "is in their order, pass its .to_numpy()."
                )
            values = values.loc[index]
        values = values.to_numpy(float, na_value=np.nan)
    if np.shape(values) != (shape := (len(index), *column_shape)):
        raise ValueError(
            f"{name} has shape {np.shape(values)}, but needs {shape}: one for each of {index_name}"
            + (" and each cluster." if column_shape else ".")
        )
    return jnp.asarray(values, float)
