"""A mixture's run, design and data as the groups of a saved file, and back."""

import os
from collections.abc import Mapping
from typing import Any

import pandas as pd
import xarray as xr

from clustglmm_jax._validation import validate_choice
from clustglmm_jax.design.dataset import PreparedDataset
from clustglmm_jax.design.design import Design
from clustglmm_jax.design.formulas.terms import Terms
from clustglmm_jax.design.outcome import Outcome
from clustglmm_jax.design.regression import Regression
from clustglmm_jax.design.standardization import Scaling
from clustglmm_jax.inference.chain import Chain
from clustglmm_jax.inference.run import SAMPLERS, Run, RunInfo, Settings, Snapshots
from clustglmm_jax.io import container, saved_data, schema
from clustglmm_jax.io.encoding import from_json, to_json
from clustglmm_jax.posterior.identified import IdentifiedPosterior
from clustglmm_jax.posterior.relabeling import ChainReport, DrawSelection, IdentificationOptions

KIND = "mixture"
_FORMULA_KEYS = ("cluster", "fixed", "random")
# Header keys and array names that equal the names of fields. Listing them keeps them fixed.
_SETTINGS_KEYS = ("chains", "warmup", "thin", "seed", "keep", "shared_start", "sampler", "coupled")
_RUN_INFO_KEYS: tuple[str, ...] = ("start_count", "negligible_count", "timed_out")
_RUN_INFO_KEYS += ("required_links", "has_fixed_labels", "problems")
_OPTION_KEYS = ("clusters", "chains", "burn", "thin", "columns")
_SELECTION_KEYS = ("chains", "draws", "components")
_SCALING_KEYS = ("unit", "origin", "basis", "random_basis")
Groups = Mapping[str, xr.Dataset]


def write_fit(
    path: str | os.PathLike[str],
    model: dict[str, Any],
    identified: IdentifiedPosterior,
    model_choice: dict[str, Any] | None,
    columns: Any = None,
    index: bool = False,
) -> None:
    run, selection, design = identified.run, identified.selection, identified.dataset.design
    keep_index = validate_choice("index", index, (True, False))
    data = saved_data.select_saved_data(
        identified.dataset.frame, design, columns, keep_index=keep_index
    )
    header = {
        "model": model,
        "settings": _get_fields(run.settings, _SETTINGS_KEYS),
        "run_info": _get_fields(run.info, _RUN_INFO_KEYS),
        "model_choice": model_choice,
        "has_omitted_columns": saved_data.has_omitted_columns(identified.dataset.frame, data),
        "padding": identified.dataset.layout.padding,
        "choice": {name: to_json(getattr(identified.options, name)) for name in _OPTION_KEYS},
        "reports": selection.reports,
        "n_considered": selection.considered_count,
        "regressions": [
            {
                "levels": to_json(regression.levels),
                "shared_level": regression.is_level_shared,
                "resolution": regression.resolution,
                "level_frequencies": to_json(regression.level_frequencies),
            }
            | {name: getattr(regression, name).to_dict() for name in _FORMULA_KEYS}
            for regression in design.regressions
        ],
    }
    arrays = {
        "selection": _get_fields(selection, _SELECTION_KEYS),
        "records": schema.name_arrays(schema.RECORDS, run.records),
        "labels": schema.name_arrays(schema.SNAPSHOTS, run.labels),
        "effects": schema.name_arrays(schema.SNAPSHOTS, run.effects),
    }
    for k, chain in enumerate(run.chains):
        names = schema.get_chain_schema(has_jumps=chain.tuning.hmc.modes is not None)
        arrays[f"chain_{k}"] = schema.name_arrays(names, chain)
    for k, regression in enumerate(design.regressions):
        arrays[f"scaling_{k}"] = _get_fields(regression.scaling, _SCALING_KEYS)
    groups = {name: container.arrays_to_dataset(group) for name, group in arrays.items()}
    container.write_file(path, KIND, header, groups | {"data": container.frame_to_dataset(data)})


def read_frame(header: Mapping[str, Any], groups: Groups) -> pd.DataFrame:
    frame = container.dataset_to_frame(groups["data"])
    if header["has_omitted_columns"]:
        saved_data.mark_omitted_columns(frame)
    return frame


def read_design(
    header: Mapping[str, Any], groups: Groups, outcomes: Mapping[str, Outcome]
) -> Design:
    regressions = [
        Regression(
            name,
            outcomes[name],
            from_json(entry["levels"]),
            **{key: Terms.from_dict(entry[key]) for key in _FORMULA_KEYS},
            is_level_shared=entry["shared_level"],
            resolution=entry["resolution"],
            level_frequencies=from_json(entry["level_frequencies"]),
            scaling=Scaling(**container.dataset_to_arrays(groups[f"scaling_{k}"])),
        )
        for k, (name, entry) in enumerate(zip(outcomes, header["regressions"], strict=True))
    ]
    model = header["model"]
    return Design(model["subject"], tuple(regressions), frozenset(model["varying"]))


def read_identified_posterior(
    header: Mapping[str, Any], groups: Groups, dataset: PreparedDataset
) -> IdentifiedPosterior:
    def read_arrays(array_names: Any, group: str) -> Any:
        return schema.build_container(array_names, container.dataset_to_arrays(groups[group]))

    def read_chain(group: str) -> Chain:
        chain = read_arrays(
            schema.get_chain_schema(has_jumps="modes-means" in groups[group]), group
        )
        return chain._replace(sweep_count=int(chain.sweep_count))

    def read_snapshots(group: str) -> Snapshots:
        values, stride = read_arrays(schema.SNAPSHOTS, group)
        return Snapshots(values, int(stride))

    settings = Settings(**header["settings"] | {"keep": tuple(header["settings"]["keep"])})
    chain_count = settings.chains if settings.sampler in SAMPLERS else 0
    run = Run(
        settings,
        tuple(read_chain(f"chain_{k}") for k in range(chain_count)),
        read_arrays(schema.RECORDS, "records"),
        read_snapshots("labels"),
        read_snapshots("effects"),
        RunInfo(**header["run_info"]),
    )
    selection = DrawSelection(
        **container.dataset_to_arrays(groups["selection"]),
        reports=tuple(ChainReport(*report) for report in header["reports"]),
        considered_count=header["n_considered"],
    )
    options = IdentificationOptions(
        **{name: from_json(value) for name, value in header["choice"].items()}
    )
    return IdentifiedPosterior(dataset, run, selection, options)


def _get_fields(source: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}
