"""The text summary of a fit, and warnings about its cluster sizes."""

import textwrap
from collections.abc import Sequence

import numpy as np
import pandas as pd

from clustglmm_jax.design.frames import format_values
from clustglmm_jax.design.regression import Regression
from clustglmm_jax.posterior.convergence import MIN_CLUSTER_SIZE, MIN_ENTROPY
from clustglmm_jax.posterior.identified import IdentifiedPosterior

_MIN_WARNING_FRACTION = 0.05  # of the draws


def describe_fit(
    identified: IdentifiedPosterior,
    assignments: pd.DataFrame,
    cluster_count_posterior: pd.Series,
    choice_notes: Sequence[str],
    problems: Sequence[str],
    cautions: Sequence[str],
) -> str:
    dataset, run, selection = identified.dataset, identified.run, identified.selection
    cluster_count, settings = selection.cluster_count, run.settings
    outcomes = ", ".join(map(_describe_outcome, dataset.design.regressions))
    headline = (
        f"{cluster_count} cluster{'s' * (cluster_count > 1)} among {len(assignments)} subjects"
    )
    if dataset.sparse:
        headline += f" (posterior probability {cluster_count_posterior.get(cluster_count, 0):.2f})"

    observed = assignments[assignments["observed"]]
    members = observed.groupby("cluster")["certainty"].agg(["size", "mean"])
    members = members.reindex(range(1, cluster_count + 1))
    table = pd.DataFrame(
        {
            "cluster": members.index,
            "subjects": members["size"].fillna(0).astype(int),
            "weight": identified.draws.weights.mean((0, 1)),
            "mean certainty": members["mean"],
        }
    )
    notes = [
        *choice_notes,
        f"{settings.chains} chain{'s' * (settings.chains > 1)} of {run.draw_count} draws"
        + (f", thinned by {settings.thin}" if settings.thin > 1 else "")
        + f"; identification kept {selection.draws.size / selection.considered_count:.0%}.",
    ]
    options, defaults = identified.options._asdict(), identified.options._field_defaults
    if arguments := [
        f"{name}={value}" for name, value in options.items() if value != defaults[name]
    ]:
        shape = "{} × {}".format(*selection.draws.shape)
        notes.append(f"With identify({', '.join(arguments)}), {shape} draws are in use.")
    if unobserved_count := len(assignments) - len(observed):
        notes.append(
            f"{unobserved_count} of the subjects have no observed outcome, and are not in "
            "the table."
        )
    for regression in dataset.design.regressions:
        if dropped := regression.aliased_names:
            names = format_values(dropped, max_count=12)
            notes.append(f"Dropped from {regression.name!r} as aliased: {names}.")
    if settings.shared_start:
        notes.append("All chains began at one point, so they have not looked for other modes.")
    if run.info.negligible_count:
        notes.append(
            f"{run.info.negligible_count} of {run.info.start_count} starts ended in modes of "
            "negligible evidence, which are not sampled."
        )
    if any(chain.tuning.hmc.modes is not None for chain in run.chains):
        notes.append(
            "The chains mixed slowly, so they were restarted with jumps between the modes that "
            "they had visited. Means average over those: see plots.parameters."
        )
    if not problems and identified.partition.entropy <= MIN_ENTROPY:
        notes.append(
            f"With entropy {identified.partition.entropy:.2f}, the data do not support assigning "
            f"subjects to {cluster_count} distinct clusters."
        )
    if problems:
        notes += ["NOT CONVERGED.", *problems]
    else:
        ess, r_hat = identified.diagnostics["ess_bulk"].min(), identified.diagnostics["r_hat"].max()
        notes.append(f"Converged: smallest bulk ESS {ess:.0f}, largest R-hat {r_hat:.4f}.")
    return "\n".join(
        [
            headline,
            textwrap.fill(f"Outcomes: {outcomes}", 100, subsequent_indent="  "),
            "",
            table.to_string(index=False, float_format="{:.3f}".format, na_rep="-"),
            "",
            *(textwrap.fill(note, 100) for note in [*notes, *cautions]),
        ]
    )


def _describe_outcome(regression: Regression) -> str:
    """Name the family, and the event of a binary outcome, without which signs are ambiguous."""
    levels = tuple(regression.levels or (0, 1))
    has_named_levels = regression.family.name == "bernoulli" and levels != (0, 1)
    event = f", the chance of {levels[1]!r}" if has_named_levels else ""
    return f"{regression.name} ({regression.family.name}{event})"


def report_empty_clusters(identified: IdentifiedPosterior) -> list[str]:
    """Return a warning if a cluster of a fit with a fixed cluster count is often empty."""
    sizes = identified.selection.select_components(np.asarray(identified.run.records.sizes))
    fractions = (sizes == 0).mean((0, 1))
    if fractions.max() < _MIN_WARNING_FRACTION:
        return []
    return [
        f"Cluster {fractions.argmax() + 1} is empty in {fractions.max():.0%} of the draws, where "
        "its parameters only repeat the prior. Fit fewer clusters, or use max_clusters=."
    ]


def report_small_clusters(identified: IdentifiedPosterior) -> list[str]:
    """Return a warning for each cluster that is the most probable one of under three subjects."""
    if identified.selection.cluster_count == 1 or not identified.has_labels:
        return []
    partition, observed = identified.partition, identified.dataset.layout.observed
    labels, messages = identified.probabilities[observed].idxmax(axis=1), []
    for cluster in np.flatnonzero(partition.sizes < MIN_CLUSTER_SIZE) + 1:
        members = labels.index[labels == cluster]
        description = (
            f"only the subject{'s' * (len(members) > 1)} {format_values(members)}"
            if len(members)
            else "no subject"
        )
        messages.append(
            f"Cluster {cluster} holds {description}, which is too few to describe a group. "
            f"{'Check their values, or fit' if len(members) else 'Fit'} again with "
            f"clusters={partition.supported_count}."
        )
    return messages


def report_full_occupancy(identified: IdentifiedPosterior) -> list[str]:
    """Return a warning if a sparse mixture often fills all components, which caps its count."""
    dataset = identified.dataset
    fraction = (identified.run.records.sizes[identified.considered_indices] > 0).all(2).mean()
    uses_all = identified.options.clusters in (None, dataset.component_count)
    if not (dataset.sparse and dataset.component_count > 1 and uses_all):
        return []
    if fraction < _MIN_WARNING_FRACTION:
        return []
    count = dataset.component_count
    return [
        f"All {count} components are filled in {fraction:.0%} of the draws, so the "
        "data may hold more clusters: raise max_clusters=. If the clusters overlap much, they may "
        "compensate for a missing random slope or covariate instead: add that, or choose clusters=."
    ]
