"""Initial states for NumPyro's chains, from the modes of the pilot fit."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from scipy.optimize import linear_sum_assignment

from clustglmm_jax.models.parameters import select_components
from clustglmm_jax.models.state import State
from clustglmm_jax.posterior.identified import IdentifiedPosterior
from clustglmm_jax.posterior.relabeling import IdentificationOptions


class PilotStart(NamedTuple):
    """The last state of one of the pilot's chains, and the index of its mode."""

    state: State
    mode: int


def find_modes(identified: IdentifiedPosterior) -> list[IdentifiedPosterior]:
    """Identify each group of chains that agree: first `identified`, then those it excluded."""
    modes, remaining = [identified], np.flatnonzero(identified.run.is_finite.all(1))
    while len(remaining := np.setdiff1d(remaining, modes[-1].selection.chains)):
        choice = IdentificationOptions(chains=tuple(remaining.tolist()))
        mode = IdentifiedPosterior.identify_clusters(identified.dataset, identified.run, choice)
        modes.append(mode.match_cluster_order(identified))
    return modes


def list_starts(
    modes: Sequence[IdentifiedPosterior],
) -> tuple[Int[np.ndarray, " label"], list[PilotStart]]:
    """Return each label's component in the first chain, and all chains' states in that numbering.

    The starts cycle through the modes, so that few chains cover many modes.
    """
    schedule = sorted(
        (rank, index, chain)
        for index, mode in enumerate(modes)
        for rank, chain in enumerate(mode.selection.chains)
    )
    states = [modes[0].run.chains[chain].state for *_, chain in schedule]
    components = [match_components(modes[0], state.labels[None])[0] for state in states]
    starts = []
    for (_, index, _), state, chain_components in zip(schedule, states, components, strict=True):
        order = chain_components[np.argsort(components[0])]
        labels = np.argsort(order).astype(state.labels.dtype)[state.labels]
        parameters = select_components(state.parameters, order)
        starts.append(PilotStart(state._replace(parameters=parameters, labels=labels), index))
    return components[0], starts


def match_components(
    mode: IdentifiedPosterior, labels: Int[np.ndarray, "draw subject"]
) -> tuple[Int[np.ndarray, " label"], float]:
    """Return the component of `labels` for each cluster, then the rest; and the squared error."""
    layout, count = mode.dataset.layout, mode.dataset.component_count
    expected = mode.probabilities.to_numpy()[layout.observed].T
    expected = np.pad(expected, ((0, count - len(expected)), (0, 0)))
    actual = np.array([(labels[:, : layout.subject_count] == k).mean(0) for k in range(count)])
    components = linear_sum_assignment(expected @ actual.T, maximize=True)[1]
    return components, float(((expected - actual[components]) ** 2).sum())
