"""Migrate the header of a saved fit from an earlier format to the current one."""

from typing import Any

Header = dict[str, Any]


def migrate_header(kind: str, header: Header, version: int) -> Header:
    for migrate in _MIGRATIONS[version - 1 :]:
        header = migrate(kind, header)
    return header


def _migrate_format_1(kind: str, header: Header) -> Header:
    """Format 1 compared no modes, chose no model, dropped no aliased terms, and kept all columns.

    It had no rounding variance or level bases. Format 2 adds only optional arrays.
    """
    if kind != "mixture":
        design = header["design"]
        return header | {"design": design | {"terms": _migrate_format_1_terms(design["terms"])}}
    outcomes = header["model"]["outcomes"].values()
    regressions = [
        regression
        | {
            "cluster": _migrate_format_1_terms(regression["cluster"]),
            "fixed": _migrate_format_1_terms(regression["fixed"], outcome["offset"]),
            "random": _migrate_format_1_terms(regression["random"]),
            "resolution": 0.0,
            "level_frequencies": None,
        }
        for regression, outcome in zip(header["regressions"], outcomes, strict=True)
    ]
    run_info: Header = {"start_count": 0, "negligible_count": 0, "timed_out": False}
    if header["settings"]["coupled"]:  # the file does not say by which links
        links = ["logits", *(f"offsets[{name!r}]" for name in header["model"]["outcomes"])]
        has_fixed_labels = header["model"]["clusters"] is not None
        run_info |= {"required_links": links, "has_fixed_labels": has_fixed_labels}
    return header | {
        "regressions": regressions,
        "run_info": run_info,
        "model_choice": None,
        "has_omitted_columns": False,
    }


def _migrate_format_1_terms(terms: Header, offset: str | None = None) -> Header:
    """An offset was a column. ``I()`` bypasses the check for an exposure without a log."""
    factor: Header = {"label": offset, "source": f"I(Q({offset!r}))", "inputs": {offset: None}}
    factor |= {"state": {}, "levels": None}
    return terms | {"aliased": [], "offset": None if offset is None else factor}


_MIGRATIONS = [_migrate_format_1]
