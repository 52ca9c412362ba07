"""Damped Newton's method on log densities with known modes."""

import numpy as np
import pytest

from clustglmm_jax.inference.newton import find_mode


@pytest.mark.parametrize("start", [0.01, 1.0, 50.0])
def test_line_search_stays_in_the_support_of_a_gamma_density(start):
    def compute_derivatives(x):
        return np.log(x[0]) - 10 * x[0] if x[0] > 0 else np.nan, 1 / x - 10, np.diag(x**-2)

    with np.errstate(divide="ignore"):
        result = find_mode(compute_derivatives, np.array([start]))
    assert result.is_converged
    np.testing.assert_allclose([result.theta[0], result.scale[0, 0]], 0.1, rtol=2e-3)


def test_convex_region_is_left_but_its_stationary_point_is_not_converged():
    def compute_derivatives(x):
        return x[0] ** 2 / 2 - x[0] ** 4 / 4, x - x**3, np.diag(3 * x**2 - 1)

    assert find_mode(compute_derivatives, np.array([0.1])).theta == pytest.approx([1])
    assert not find_mode(compute_derivatives, np.zeros(1)).is_converged


def test_density_without_parameters_is_converged():
    assert find_mode(lambda x: (0.0, x, np.eye(0)), np.empty(0)).is_converged
