"""A small panel, and functions that build both models' designs from it. Nothing here compiles."""

import re

import numpy as np
import pandas as pd

import clustglmm_jax as cg

_RNG = np.random.default_rng(0)
PANEL = pd.DataFrame(
    {"id": np.arange(24).repeat(5), "t": np.tile(range(5), 24), "y": _RNG.normal(size=120)}
)


def prepare_dataset(data, family="gaussian", **options):
    model = cg.Model({"y": cg.Outcome(family, **options)}, subject="id", clusters=1)
    return model.prepare_dataset(data)


def build_mixture_reader(data, formula="t"):
    """Return the names of the columns, and a function that builds them for new rows."""
    (regression,) = prepare_dataset(data, cluster=formula).design.regressions
    return regression.cluster.names, regression.build_columns


def build_location_scale_reader(data, formula="t"):
    design = cg.LocationScale(f"y ~ {formula}", subject="id")._build_problem(data)[0].design
    return design.names, lambda rows: design.read_rows(rows)[0]


READER_BUILDERS = [build_mixture_reader, build_location_scale_reader]


def assign_cycle(name, values, dtype=None):
    """Return the panel with `values` repeated down the column `name`."""
    column = pd.Series([values[k % len(values)] for k in range(len(PANEL))], dtype=dtype)
    return PANEL.assign(**{name: column})


def evaluate_correction(error, pattern, data):
    """Evaluate the code that the group of `pattern` finds in the message of `error`."""
    return eval(re.search(pattern, str(error.value))[1], {"pd": pd, "data": data})
