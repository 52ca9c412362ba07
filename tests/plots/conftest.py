"""Fixtures of the tests of figures."""

import matplotlib.pyplot as plt
import pytest


@pytest.fixture(autouse=True)
def close_figures():
    """Applies to every test of a module that imports it."""
    yield
    plt.close("all")
