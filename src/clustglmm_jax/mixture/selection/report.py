"""The notes, cautions and problems about model selection in a printed fit."""

from clustglmm_jax.design.dataset import PreparedDataset
from clustglmm_jax.design.frames import format_values
from clustglmm_jax.mixture.selection.choice import MAX_CLUSTERS, ModelChoice
from clustglmm_jax.posterior.convergence import MIN_CLUSTER_SIZE


def describe_choice(choice: ModelChoice, dataset: PreparedDataset) -> list[str]:
    """Return the lines that name the additions and, for one cluster, the best partition."""
    largest_count = choice.table.index.max()
    range_text = f" from 1 to {largest_count} clusters" * (int(largest_count) > 1)
    lines = [f"Chosen{range_text}: see fit.selection and fit.model."]
    for name, extension in zip(dataset.design.names, choice.extensions, strict=True):
        if additions := extension.describe():
            lines.append(f"Added to {name}: {', '.join(additions)}.")
    if choice.cluster_count > 1 and any(
        regression.family.has_sigma or regression.extra_count
        for regression in dataset.design.regressions
    ):
        verb = (
            "differ by cluster"
            if "sigma" in dataset.design.varying
            else "are shared by the clusters"
        )
        lines.append(f"Residual variances {verb}.")
    if choice.cluster_count == 1:
        lines.append(_describe_best_partition(choice))
    return lines


def list_choice_cautions(choice: ModelChoice, dataset: PreparedDataset) -> list[str]:
    cautions, layout = [], dataset.layout
    if choice.isolated_subjects:
        ids = layout.ids[layout.observed][list(choice.isolated_subjects)]
        cautions.append(
            f"The subjects {format_values(ids)} lie far from all others. They are too few for a "
            "cluster, and can hide clusters among the rest. Check their values, or fit again "
            "without them."
        )
    if choice.cluster_count == MAX_CLUSTERS:
        cautions.append(
            f"The fit chose {MAX_CLUSTERS} clusters, which is the maximum that it tries. "
            f"Compare it with fit.with_clusters({MAX_CLUSTERS + 1})."
        )
    return cautions


def list_choice_problems(choice: ModelChoice) -> list[str]:
    if not choice.timed_out:
        return []
    return [
        "max_seconds stopped the choice of the model before all candidates were tried. Fit again "
        "with more time."
    ]


def _describe_best_partition(choice: ModelChoice) -> str:
    table = choice.table.drop(1)
    if table.empty:
        return "No division of the subjects was tried, or none held."
    # A larger partition must be as probable as the smallest, and keep every cluster populated.
    is_usable = table["log_evidence"] >= table["log_evidence"].iloc[0]
    usable = table[is_usable & (table["smallest_size"] >= MIN_CLUSTER_SIZE)]
    count = table.index[0] if usable.empty else usable["criterion"].idxmin()
    *sizes, smallest = choice.sizes[choice.table.index.get_loc(count)]
    row = table.loc[count]
    text = (
        "The subjects do not fall into distinct groups. To describe them all the same, the best "
        f"division is fit.with_clusters({count}), with about {', '.join(map(str, sizes))} and "
        f"{smallest} subjects and entropy {row['entropy']:.2f}."
    )
    if row["log_evidence"] < 0:
        text += (
            " It fits no better than one cluster, so these are uncertain and it may not converge."
        )
    return text
