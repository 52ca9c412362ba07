"""The Gibbs form: the mixture's state as sites, which the package's sweep updates.

Conditional on the random effects, an offset that is confounded with them mixes slowly. So the sites
hold each effect's residual from its surrogate mean, and the effects move with NUTS's offsets.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jaxtyping import Array, Float, Int, PRNGKeyArray
from numpyro.distributions import Categorical

from clustglmm_jax._arrays import stack_trees
from clustglmm_jax._jax.linalg import (
    AnyArray,
    invert_cholesky,
    multiply_matrix_vector,
    multiply_transposed_matrix_vector,
)
from clustglmm_jax._jax.precision import enable_float64
from clustglmm_jax._jax.variates import SHARDED_GENERATOR
from clustglmm_jax.design.dataset import PreparedDataset
from clustglmm_jax.inference import gibbs, sites, surrogate
from clustglmm_jax.inference.chain import Chain
from clustglmm_jax.inference.tuning import HMCParameters, Tuning
from clustglmm_jax.models.likelihood import Data
from clustglmm_jax.models.parameters import Parameters
from clustglmm_jax.models.state import State, select_by_label, update_evaluation
from clustglmm_jax.numpyro_interface.links import shift_surrogate
from clustglmm_jax.numpyro_interface.starts import PilotStart


class GibbsSites(NamedTuple):
    """The values that HMCGibbs carries between sweeps. Field names determine site names."""

    parameters: Parameters
    components: Int[AnyArray, " subject"]
    residuals: Float[AnyArray, "effect subject"]
    start: Int[AnyArray, ""] | None = None  # the index of the chain's start, which never changes


class GibbsUpdater:
    """Applies a warmed-up chain's sweep to data that the enclosing model changes at each step."""

    def __init__(
        self, dataset: PreparedDataset, chain: Chain, starts: Sequence[PilotStart]
    ) -> None:
        self.dataset, self.chain = dataset, chain
        with enable_float64():
            values = [_convert_to_sites(dataset.layout.data, chain.tuning, x.state) for x in starts]
        self._starts = stack_trees(values)
        modes = [start.mode for start in starts]
        self._start_probabilities = 1 / np.bincount(modes)[modes] / len(set(modes))

    def declare_sites(self, name: str, data: Data) -> GibbsSites:
        """Declare the Gibbs sites. A draw of them is a start, with all modes equally likely."""
        index = numpyro.sample(get_start_site(name), Categorical(self._start_probabilities))
        start: GibbsSites = jax.tree.map(lambda x: jnp.asarray(x)[index], self._starts)
        if data.log_odds is not None:  # a chain cannot begin where its density is 0
            is_excluded = jnp.isneginf(select_by_label(data.log_odds, start.components))
            allowed_labels = data.log_odds.argmax(0).astype(start.components.dtype)
            start = start._replace(
                components=jnp.where(is_excluded, allowed_labels, start.components)
            )
        return sites.declare_sites(name, start)._replace(start=index)

    def restore_state(self, data: Data, values: GibbsSites) -> tuple[State, Tuning]:
        """Return the state, with a stale evaluation, and the tuning for the offsets of `data`."""
        tuning, base_data = self.chain.tuning, _remove_logits_and_factor(data)
        shifted = shift_surrogate(tuning.surrogate, self.dataset.layout.data, base_data)
        tuning = tuning._replace(surrogate=shifted)
        parameters, labels, residuals, _ = values
        effects = residuals + _compute_mean_effects(base_data, tuning, parameters, labels)
        return State(parameters, labels, effects, self.chain.state.evaluation), tuning

    def update(self, key: PRNGKeyArray, data: Data, values: GibbsSites) -> GibbsSites:
        state, tuning = self.restore_state(data, values)
        if data.log_odds is not None:  # uniform weights cancel, so only the logits count
            uniform = jnp.full_like(state.parameters.log_weights, -jnp.log(len(data.log_odds)))
            state = state._replace(parameters=state.parameters._replace(log_weights=uniform))
        # A sparse mixture's collapsed move renumbers the labels, which would change a factor.
        has_label_dependence = data.log_odds is not None or (
            self.dataset.sparse and data.factor is not None
        )
        if has_label_dependence or not self.chain.tuning.hmc.step_count:
            tuning = tuning._replace(hmc=HMCParameters(jnp.zeros((0, 0)), tuning.hmc.step_size, 0))
        hyper, tuning, state = jax.tree.map(jnp.asarray, (self.dataset.hyper, tuning, state))
        key = sites.derive_sweep_key(key, SHARDED_GENERATOR)
        state, _ = gibbs.run_sweep(key, data, hyper, tuning, update_evaluation(data, state))
        return _convert_to_sites(_remove_logits_and_factor(data), tuning, state)._replace(
            start=values.start
        )


def get_start_site(name: str) -> str:
    return f"{name}.start"


def _remove_logits_and_factor(data: Data) -> Data:
    return data._replace(log_odds=None, factor=None)


@jax.jit
def _convert_to_sites(data: Data, tuning: Tuning, state: State) -> GibbsSites:
    mean = _compute_mean_effects(data, tuning, state.parameters, state.labels)
    return GibbsSites(state.parameters, state.labels, state.effects - mean)


@jax.jit
def _compute_mean_effects(
    data: Data, tuning: Tuning, parameters: Parameters, labels: Array
) -> Array:
    equations = surrogate.build_normal_equations(data.structure, tuning.surrogate, parameters)
    matrix, vector = (select_by_label(x, labels) for x in equations)
    root = invert_cholesky(matrix)
    return multiply_transposed_matrix_vector(root, multiply_matrix_vector(root, vector))
