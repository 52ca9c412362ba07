"""Log-likelihoods of subjects, with the random effects and the cluster integrated out."""

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float
from scipy.special import logsumexp

from clustglmm_jax._validation import check_memory
from clustglmm_jax.design.design import Design
from clustglmm_jax.design.frames import suggest_reshape
from clustglmm_jax.design.ids import read_subjects
from clustglmm_jax.design.layout import Layout, build_layout
from clustglmm_jax.models.parameters import Draws
from clustglmm_jax.posterior.identified import IdentifiedPosterior
from clustglmm_jax.posterior.rows import select_by_cluster
from clustglmm_jax.posterior.subjects import build_subject_coordinate

_NEGLIGIBLE_WEIGHT = 1e-4


def build_new_data_layout(design: Design, data: pd.DataFrame) -> Layout:
    """Validate `data`, and build its layout for quadrature."""
    read_subjects(data, design.subject)
    if missing_names := [name for name in design.names if name not in data.columns]:
        hint = suggest_reshape(data, missing_names[0])
        raise ValueError(
            f"The outcomes {missing_names} are not columns of the data. If they were not "
            f"measured, add them as missing: data[{missing_names[0]!r}] = None. {hint}".strip()
        )
    return build_layout(design, data, 1, is_single_use=True)


def compute_log_likelihoods(
    layout: Layout, draws: Draws, nodes: int | None, *, precise: bool = True
) -> Float[np.ndarray, "draw id"]:
    """Return log p(y_i) under each draw; 0 for a subject with no observed outcome."""
    draw_count, quadrature = len(draws.weights), layout.quadrature
    check_memory(
        8 * draw_count * len(layout.ids), f"{draw_count} draws of each subject", "Raise thin=."
    )
    if nodes is None:
        rule = quadrature.choose_rule(draws, precise=precise)
    else:
        rule = quadrature.build_fixed_rule(nodes)
    values = np.zeros((draw_count, len(layout.ids)))
    observed_indices = np.flatnonzero(layout.observed)
    for subject_slice in quadrature.split_subjects(draws):
        log_joint = quadrature.compute_log_joint(
            draws, rule, refine_all=nodes is not None, subject_slice=subject_slice
        )
        values[:, observed_indices[subject_slice]] = logsumexp(log_joint, axis=1)
    return values


def compute_raw_log_likelihoods(
    identified: IdentifiedPosterior,
    data: pd.DataFrame | None,
    nodes: int | None,
    thin: int,
    precise: bool,
) -> xr.DataArray:
    """Return log p(y_i) of the fitted data, or of other `data`, by chain and draw."""
    dataset, run, selection = identified.dataset, identified.run, identified.selection
    layout = dataset.layout if data is None else build_new_data_layout(dataset.design, data)
    chains, draw_indices = identified.considered_indices
    draw_labels = draw_indices
    if identified.options.clusters and dataset.sparse:  # only the draws with that many
        chains, draw_indices = selection.chains[:, None], selection.draws
        draw_labels = np.arange(draw_indices.shape[1])
    index = chains, draw_indices[..., ::thin]
    draws = run.draws.select_draws(index).merge_chains()
    is_empty = np.reshape(run.records.sizes[index] == 0, draws.weights.shape)
    if data is None and nodes is None:
        # A subject's responsibility for a component is, on average over draws, the probability
        # that it is assigned there. A filled component has a weight below ε/n with probability
        # about ε. So the responsibilities that are dropped sum to about ε, even with outliers.
        is_negligible = is_empty & (draws.weights < _NEGLIGIBLE_WEIGHT / layout.subject_count)
        draws = draws._replace(weights=np.where(is_negligible, 0, draws.weights))
    # An empty component is a fresh prior draw, so among filled ones it would slow their batch.
    order = np.argsort(is_empty, axis=1, kind="stable")
    draws = Draws(*(select_by_cluster(x, order[:, : x.shape[1]]) for x in draws))

    values = compute_log_likelihoods(layout, draws, nodes, precise=precise)
    coords = {
        "chain": chains.ravel(),
        "draw": draw_labels[::thin],
        "subject": build_subject_coordinate(layout.ids),
    }
    shape = [len(axis) for axis in coords.values()]
    return xr.DataArray(values.reshape(shape), coords, list(coords), "log_likelihood")
