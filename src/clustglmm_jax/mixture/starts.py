"""Parse the ``init`` argument into an initial state for each chain."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from clustglmm_jax.design.dataset import PreparedDataset
from clustglmm_jax.design.frames import format_values
from clustglmm_jax.design.variables import from_data_scale, list_variables
from clustglmm_jax.inference.mode_search import Labels, Start
from clustglmm_jax.mixture.fit import Fit
from clustglmm_jax.posterior.classification import compute_cluster_posteriors

Init: TypeAlias = Mapping[str, Any] | pd.Series | Fit | None


def parse_starts(
    dataset: PreparedDataset, init: Init | Sequence[Init], chain_count: int
) -> list[Start]:
    inits = list(init) if isinstance(init, list | tuple) else [init] * chain_count
    if len(inits) != chain_count:
        raise ValueError(
            f"init has {len(inits)} starts for {chain_count} chains. Give one for each."
        )
    return [_parse_start(dataset, value, chain) for chain, value in enumerate(inits)]


def convert_to_labels(
    dataset: PreparedDataset, init: Init | Sequence[Init], chain_count: int
) -> list[Start]:
    """Return the starts as partitions, which are valid under any within-cluster model."""

    def classify_subjects(init: Any) -> Any:
        if isinstance(init, Fit):
            return init.classify(dataset.frame, nodes=1, draws=1).assignments["cluster"]
        if isinstance(init, Mapping):
            draw, layout = from_data_scale(dataset.design, init).select_draws(None), dataset.layout
            probabilities, _ = compute_cluster_posteriors(
                layout, draw, layout.quadrature.build_fixed_rule(1)
            )
            return pd.Series(probabilities[0].argmax(1), layout.ids)
        return init

    inits = (
        [*map(classify_subjects, init)]
        if isinstance(init, list | tuple)
        else classify_subjects(init)
    )
    return parse_starts(dataset, inits, chain_count)


def keep_matching_starts(starts: Sequence[Start], cluster_count: int) -> list[Start]:
    """Replace each result of `convert_to_labels` that has another number of clusters by None."""
    return [x if x is not None and np.max(x) + 1 == cluster_count else None for x in starts]


def _parse_start(dataset: PreparedDataset, init: Any, chain: int) -> Start:
    if init is None:
        return None
    if isinstance(init, pd.Series):
        return _encode_labels(dataset, init)
    if isinstance(init, Fit):
        last_draw = init.posterior.isel(chain=chain % init.posterior.sizes["chain"], draw=-1)
        init = {variable.name: last_draw[variable.name] for variable in list_variables(init.design)}
    if not isinstance(init, Mapping):
        raise ValueError(
            "init must be a dict of parameters, a Series of labels by subject, a Fit, or a list "
            f"with one of these for each chain, not a {type(init).__name__}."
        )
    draw = from_data_scale(dataset.design, init)
    _check_cluster_count(dataset, len(draw.weights))
    return draw


def _encode_labels(dataset: PreparedDataset, labels: pd.Series) -> Labels:
    layout = dataset.layout
    if labels.index.has_duplicates:
        repeated = labels.index[labels.index.duplicated()]
        raise ValueError(
            f"init lists the subjects {format_values(repeated)} twice. Give one label for each."
        )
    ids = layout.ids[layout.observed]
    codes, distinct = pd.factorize(labels.reindex(ids), sort=True)
    if (codes < 0).any():
        raise ValueError(
            f"init has no label for the subjects {format_values(ids[codes < 0])}. Index it by id."
        )
    _check_cluster_count(dataset, len(distinct))
    return np.pad(codes, (0, layout.data.counts.shape[1] - len(codes)))


def _check_cluster_count(dataset: PreparedDataset, count: int) -> None:
    if count > dataset.component_count:
        raise ValueError(
            f"init has {count} clusters, but the model at most {dataset.component_count}."
        )
