"""Data sets and other packages' results in ../shared, outside the repository.

A test that needs a missing file is skipped, or fails if the environment variable CI is not empty.
"""

import json
import os
from pathlib import Path

import pandas as pd
import pytest

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
SHARED_DIRECTORY = REPOSITORY_ROOT.parent / "shared"


def _require_file(path):
    if not path.exists():
        if os.environ.get("CI"):
            pytest.fail(f"{path} does not exist, and CI is set.")
        pytest.skip(f"{path} does not exist.")
    return path


def load_dataset(name, directory="data"):
    return pd.read_csv(_require_file(SHARED_DIRECTORY / directory / f"{name}.csv"))


def load_reference_results(name):
    return json.loads(_require_file(SHARED_DIRECTORY / "reference" / f"{name}.json").read_text())
