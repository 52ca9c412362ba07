"""Figures of a mixture's draws: its components, their number, and its parameters."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from clustglmm_jax._validation import validate_choice, validate_choices
from clustglmm_jax.design.variables import Variable, list_variables
from clustglmm_jax.mixture.fit import Fit
from clustglmm_jax.plots import marks
from clustglmm_jax.plots.canvas import AxesArgument, create_panels, escape_mathtext, flag_figure
from clustglmm_jax.plots.validation import validate_fit
from clustglmm_jax.posterior.labeled import format_scalar_label


@flag_figure
def occupancy(
    fit: Fit, chains: int | Iterable[int] | None = None, *, ax: AxesArgument = None
) -> Figure:
    """Trace the number of subjects in each raw component, with the chains concatenated.

    A component has the color of the cluster that it is most often assigned to, and is gray if it
    is assigned to none. Traces that cross show label switching.
    """
    validate_fit(fit)
    sizes, selection = fit.raw["occupancy"].to_numpy(), fit.identified.selection
    all_chains, draw_count = range(len(sizes)), sizes.shape[1]
    selected_chains = validate_choices(
        "chains", all_chains if chains is None else chains, all_chains
    )
    figure, (panel,) = create_panels(1, ax, size=(6.4, 2.8))
    for index, chain in enumerate(selected_chains):
        cluster_components = selection.components[selection.chains == chain].reshape(
            -1, fit.n_clusters
        )
        for component in np.flatnonzero(sizes[chain].any(0)):
            counts = (cluster_components == component).sum(0)
            color = marks.get_color(counts.argmax()) if counts.any() else marks.GRAY
            trace = sizes[chain, :, component]
            panel.plot(
                index * draw_count + np.arange(draw_count), trace, color=color, linewidth=0.6
            )
        if index:
            panel.axvline(index * draw_count, color="black", linewidth=0.5)
    panel.set_xticks(
        draw_count * (np.arange(len(selected_chains)) + 0.5), list(map(str, selected_chains))
    )
    panel.tick_params("x", length=0)
    panel.set(xmargin=0, xlabel=f"chain ({draw_count} draws each)", ylabel="subjects")
    panel.set_ylim(bottom=-0.02 * sizes.max())
    marks.add_cluster_legend(panel, fit.n_clusters)
    return figure


@flag_figure
def number_of_clusters(fit: Fit, *, ax: AxesArgument = None) -> Figure:
    """Draw the probability of each number of filled components, with each chain's as a point."""
    validate_fit(fit)
    filled_counts = fit.raw["n_filled"].to_numpy()[fit.identified.considered_indices]
    component_count, probabilities = fit.raw.sizes["component"], fit.n_clusters_posterior
    cluster_counts = np.arange(
        max(filled_counts.min() - 1, 1), min(filled_counts.max() + 1, component_count) + 1
    )
    figure, (panel,) = create_panels(1, ax, size=(3.6, 2.8))
    bars = panel.bar(probabilities.index, probabilities, color="0.75")
    for index, chain_counts in enumerate(filled_counts):
        x = cluster_counts + marks.compute_dodge_offset(index, len(filled_counts)) / 2
        is_equal = chain_counts[:, None] == cluster_counts
        (points,) = panel.plot(x, is_equal.mean(0), ".", color="black", clip_on=False)
    panel.set(
        xticks=cluster_counts, xlim=(cluster_counts[0] - 0.6, cluster_counts[-1] + 0.6), ylim=(0, 1)
    )
    panel.set(xlabel="number of clusters", ylabel="probability")
    marks.add_legend(panel, [bars, points], ["all chains", "each chain"])
    return figure


class _ParameterEntry(NamedTuple):
    """One scalar entry of a variable, either per cluster or shared by all."""

    variable: Variable
    position: int

    def select_values(self, values: np.ndarray) -> Float[np.ndarray, "draw copy"]:
        """Select this entry from `values`, the whole variable with one leading draw axis."""
        by_entry = values.reshape(len(values), -1, self.variable.size)
        return by_entry[..., self.position]


@flag_figure
def parameters(
    fit: Fit,
    names: str | Iterable[str] | None = None,
    *,
    kind: Literal["density", "ecdf"] = "density",
    truth: Mapping[str, Any] | None = None,
    ax: AxesArgument = None,
) -> Figure:
    """Compare parameters across clusters, one panel for each entry. Shared ones are black.

    Parameters
    ----------
    names
        Variables of `Fit.posterior`, such as ``"beta_income"``, or entries, such as
        ``"beta_income[age]"``. By default the coefficients that differ by cluster.
    truth
        True values for any of the variables, as `Model.simulate` takes them, in the order of the
        fit's clusters. They are dashed lines.
    """
    validate_fit(fit)
    is_density = validate_choice("kind", kind, ("density", "ecdf")) == "density"
    posterior, entries_by_name = fit.identified.parameters, _build_entries(fit)
    if names is None:
        names = [v.name for v in list_variables(fit.design) if v.kind == "beta"] or "weights"
    names = validate_choices("names", names, entries_by_name)
    entries = {label: entry for name in names for label, entry in entries_by_name[name].items()}
    shapes = {name: array.shape[2:] for name, array in posterior.items()}
    true_values = _validate_truth({} if truth is None else truth, shapes)

    figure, axes = create_panels(len(entries), ax, size=(3, 2.4), columns=3)
    for panel, (label, entry) in zip(axes, entries.items(), strict=True):
        name = entry.variable.name
        values = entry.select_values(posterior[name].to_numpy().reshape(-1, *shapes[name]))
        for cluster, column in enumerate(values.T):
            color = marks.get_color(cluster) if entry.variable.has_cluster_axis else "black"
            if is_density:
                _draw_density(panel, column, color)
            else:
                panel.ecdf(column, color=color)
            if name in true_values:
                value = entry.select_values(true_values[name][None])[0, cluster]
                panel.axvline(value, color=color, linestyle="--", linewidth=1)
        panel.set_xlabel(escape_mathtext(label if len(label) < 32 else _wrap_label(label)))
        panel.locator_params("x", nbins=4)
    axes[0].set_ylabel("density" if is_density else "share of draws")
    if any(entry.variable.has_cluster_axis for entry in entries.values()):
        marks.add_cluster_legend(axes[-1], fit.n_clusters)
    return figure


def _build_entries(fit: Fit) -> dict[str, dict[str, _ParameterEntry]]:
    """Map each variable name and entry label to its entries, without symmetric duplicates."""
    entries_by_name: dict[str, dict[str, _ParameterEntry]] = {}
    for variable in list_variables(fit.design):
        entries = entries_by_name[variable.name] = {}
        first_diagonal = int(variable.kind == "random_corr")
        for position, index in enumerate(np.ndindex(variable.shape)):
            if "effect_other" in variable.coords and index[1] - index[0] < first_diagonal:
                continue
            keys = [labels[k] for labels, k in zip(variable.coords.values(), index, strict=True)]
            entries[format_scalar_label(variable.name, keys)] = _ParameterEntry(variable, position)
        entries_by_name |= {label: {label: entry} for label, entry in entries.items()}
    return entries_by_name


def _wrap_label(label: str) -> str:
    return label.replace("[", "\n[", 1).replace(", ", ",\n")


def _validate_truth(truth: Any, shapes: dict[Any, tuple[int, ...]]) -> dict[str, np.ndarray]:
    if not isinstance(truth, Mapping):
        raise ValueError(
            f"truth must map variable names to arrays, not be a {type(truth).__name__}."
        )
    for name in validate_choices("Each key of truth", list(truth), shapes):
        if (shape := np.shape(truth[name])) != shapes[name]:
            raise ValueError(f"truth[{name!r}] has shape {shape}, but needs {shapes[name]}.")
    return {name: np.asarray(value, float) for name, value in truth.items()}


def _draw_density(panel: Axes, draws: Float[np.ndarray, " draw"], color: str) -> None:
    from scipy.stats import gaussian_kde

    low, high = np.quantile(draws, [0.0005, 0.9995])
    if low == high:
        panel.axvline(low, color=color)
    else:
        grid = np.linspace(low, high, 200)
        height = gaussian_kde(draws)(grid)
        panel.plot(grid, height, color=color)
        area = panel.fill_between(grid, height, color=color, alpha=0.2, linewidth=0)
        area.sticky_edges.y[:] = [0]
    panel.set_yticks([])
