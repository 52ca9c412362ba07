"""Arrays of draws as labeled Datasets."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np
import xarray as xr

from clustglmm_jax.design.design import Design
from clustglmm_jax.design.variables import list_variables, to_data_scale
from clustglmm_jax.inference.gibbs import NUTS_STATISTICS, get_stage_names
from clustglmm_jax.inference.run import Run
from clustglmm_jax.models.parameters import Draws
from clustglmm_jax.models.structure import Structure

DRAW_DIMS = ("chain", "draw")


def format_scalar_label(name: object, keys: Sequence[object]) -> str:
    """Return ``name[key, key]``, or `name` alone if there are no `keys`."""
    return f"{name}[{', '.join(map(str, keys))}]" if keys else str(name)


def build_parameter_dataset(design: Design, draws: Draws, axis: str = "cluster") -> xr.Dataset:
    """Label (chain, draw) arrays on the data's scale. `axis` names the cluster dimension."""
    values = to_data_scale(design, draws)
    chain_count, draw_count, cluster_count = draws.weights.shape
    coords = {
        "chain": range(chain_count),
        "draw": range(draw_count),
        axis: range(1, cluster_count + 1),
    }
    arrays = {}
    for variable in list_variables(design):
        arrays[variable.name] = (
            (*DRAW_DIMS, *[axis] * variable.has_cluster_axis, *variable.coords),
            values[variable.name],
        )
        coords |= variable.coords  # type: ignore[arg-type]
    return xr.Dataset(arrays, coords)


def build_raw_dataset(design: Design, structure: Structure, run: Run) -> xr.Dataset:
    """Label every draw of every component, the hyperparameters and the sampler's statistics."""
    records, component_dims = run.records, (*DRAW_DIMS, "component")
    with np.errstate(all="ignore"):  # empty components are draws from a heavy-tailed prior
        raw = build_parameter_dataset(design, run.draws, "component")
    raw["occupancy"] = component_dims, np.asarray(records.sizes, int)
    raw["n_filled"] = (raw["occupancy"] > 0).sum("component")
    raw["e0"] = DRAW_DIMS, records.parameters.e0
    if structure.effect_count:
        # Q is the scale of a precision, so it changes units as a precision does.
        scale = design.effect_map @ records.parameters.random_scale @ design.effect_map.T
        q = xr.DataArray(np.linalg.inv(scale), dims=(*component_dims, "effect", "effect_other"))
        raw["Q"] = q if "covariance_scale" in design.varying else q.isel(component=0)

    for name, values in zip(NUTS_STATISTICS, np.moveaxis(records.nuts, 2, 0), strict=False):
        raw[name] = DRAW_DIMS, values.astype({"diverging": bool, "n_steps": int}.get(name, float))

    stages = np.mean(records.stages_accepted, 3, where=records.sizes[:, :, None] > 0)
    moves = {
        "subjects": records.subjects_accepted,
        "collapsed": records.collapsed_accepted,
        **dict(zip(get_stage_names(structure), np.moveaxis(stages, 2, 0), strict=True)),
        "e0": records.e0_accepted,
    }
    moves = {name: rates for name, rates in moves.items() if np.isfinite(rates).any()}
    raw["acceptance"] = (
        (*DRAW_DIMS, "move"),
        np.moveaxis(np.reshape([*moves.values()], (len(moves), *stages.shape[:2])), 0, 2),
    )
    return raw.assign_coords(move=list(moves))


def select_distinct_scalars(
    design: Design,
    posterior: xr.Dataset,
    *,
    kinds: Collection[str] | None = None,
    outcomes: Collection[str] | None = None,
    clusters: Iterable[int] | None = None,
) -> xr.Dataset:
    """Select parameters, with each entry of a symmetric matrix once.

    Parameters that all clusters share belong to each. The weights belong to no outcome.
    """
    names = np.array(design.effect_names, dtype=object)
    effect_outcomes = [
        regression.name for regression in design.regressions for _ in regression.effect_names
    ]
    is_requested = np.array(
        [outcomes is None or outcome in outcomes for outcome in effect_outcomes], bool
    )
    selected, coords = {}, {dim: posterior.variables[dim] for dim in (*DRAW_DIMS, "cluster")}
    for variable in list_variables(design):
        array = posterior.variables[variable.name]  # a DataArray would copy and align indexes
        if kinds is not None and variable.kind not in kinds:
            continue
        if "effect_other" in variable.coords:
            pairs = np.triu(is_requested[:, None] | is_requested, k=variable.kind == "random_corr")
            (first, second), dim = pairs.nonzero(), f"{variable.kind}_pair"
            array = xr.Variable((*array.dims[:-2], dim), array.data[..., first, second])
            coords[dim] = xr.Variable(dim, names[first] + ", " + names[second])
        elif "effect" in variable.coords:
            array, coords["effect"] = (
                array[..., is_requested],
                posterior.variables["effect"][is_requested],
            )
        elif outcomes is not None and variable.outcome not in outcomes:
            continue
        else:
            coords |= {dim: posterior.variables[dim] for dim in variable.coords}
        selected[variable.name] = array
    scalars = xr.Dataset(selected, coords)
    return scalars if clusters is None else scalars.sel(cluster=list(clusters))
