"""Reject uses of a mixture that would silently give a wrong posterior.

Value checks are skipped while JAX traces the model. NumPyro first runs it untraced,
except for parallel chains.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Bool, Float
from numpyro.distributions import MaskedDistribution
from numpyro.primitives import Messenger

from clustglmm_jax.design.frames import format_values
from clustglmm_jax.models.likelihood import Data
from clustglmm_jax.models.state import State, build_subject_vectors


class HandlerCheck(Messenger):
    """Rejects plates, masks and prior draws of a mixture's latent sites.

    The first site reveals whether an outer handler masks them.
    """

    def __init__(self, name: str) -> None:
        if jnp.zeros(()).dtype != np.float64:
            raise ValueError("The mixture needs float64. Call numpyro.enable_x64() first.")
        super().__init__()
        self.name = name
        self.is_masked: bool | None = None

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] != "sample":
            return
        if msg["cond_indep_stack"]:
            raise ValueError(
                f"{self.name!r} is already vectorized over its subjects. Add it outside any plate."
            )
        if self.is_masked is None:
            self.is_masked = isinstance(msg["fn"], MaskedDistribution)
        if self.is_masked and msg["kwargs"]["rng_key"] is not None:
            raise ValueError(
                f"{self.name!r} can be neither masked nor drawn from its prior, as by Predictive "
                "without posterior samples. To draw data from parameters, use the Model's "
                "simulate()."
            )


class SiteDeclarationGuard(Messenger):
    """Rejects sites in the user's factor, which the moves and the quadrature call many times."""

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] in ("sample", "param", "deterministic"):
            raise ValueError(
                f"factor= declares the site {msg['name']!r}. Declare sites in the model itself, "
                "and let factor return a log_prob for each subject."
            )


def raise_if_partly_nan(
    name: str, values: Float[Array, " n ..."], index: pd.Index, unit: str
) -> None:
    """Raise if only some rows have NaN. If all do, NumPyro may still find valid parameters."""
    if isinstance(values, jax.core.Tracer):
        return
    invalid_keys = index[np.isnan(values).reshape(len(index), -1).any(1)]
    if 0 < len(invalid_keys) < len(index):
        raise ValueError(
            f"{name} is NaN for {len(invalid_keys)} of the {unit}: {format_values(invalid_keys)}. "
            "Fill in the missing values that it is computed from. Where the outcome is missing "
            "too, any finite value is valid."
        )


def check_logits(logits: Float[Array, "subject cluster"], ids: pd.Index) -> None:
    """Raise if a row of `logits` defines no probabilities."""
    raise_if_partly_nan("logits", logits, ids, "subjects")
    if isinstance(logits, jax.core.Tracer):
        return
    if len(invalid_ids := ids[np.isinf(np.asarray(logits).max(1))]):
        raise ValueError(
            f"logits has +inf, or -inf in every column, for {len(invalid_ids)} of the subjects: "
            f"{format_values(invalid_ids)}. For a known label, set only the other columns to -inf."
        )


def check_factor(name: str, ids: pd.Index, data: Data, state: State) -> Bool[Array, " subject"]:
    """Check that each subject's factor is independent of the other subjects.

    Subjects are updated or integrated in parallel. Returns a mask of the dependent ones, for a
    later `raise_if_dependent` if the values are traced.
    """
    if (factor := data.factor) is None:
        return jnp.zeros(len(ids), bool)
    labels, vectors, subject_count = state.labels, build_subject_vectors(data, state), len(ids)
    is_perturbed = np.random.default_rng(0).random((9, len(labels))) < 0.5
    is_perturbed[0] = False

    def evaluate_perturbed(mask: Array) -> Array:
        return factor((labels + mask) % data.structure.component_count, vectors + 0.1 * mask)

    values = jax.lax.stop_gradient(jax.vmap(evaluate_perturbed)(jnp.asarray(is_perturbed)))
    raise_if_partly_nan(f"The factor of {name!r}", values[0, :subject_count], ids, "subjects")
    is_same = jnp.isclose(values, values[0], rtol=1e-10, atol=1e-10, equal_nan=True) | is_perturbed
    is_dependent = ~is_same[:, :subject_count].all(0)
    if not isinstance(is_dependent, jax.core.Tracer):
        raise_if_dependent(name, ids[np.asarray(is_dependent)])
    return is_dependent


def raise_if_dependent(name: str, dependent_ids: pd.Index) -> None:
    if len(dependent_ids):
        raise ValueError(
            f"In the factor of {name!r}, the value for subject "
            f"{format_values(dependent_ids, max_count=1)} depends on other subjects' clusters or "
            "effects. Each value may depend only on that subject's cluster and effects."
        )
