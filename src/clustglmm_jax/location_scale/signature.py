"""Recognize the extended model that a fit came from, without holding its code."""

import hashlib
import platform
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from clustglmm_jax._jax.precision import enable_float64
from clustglmm_jax.location_scale.blocks import build_blocks
from clustglmm_jax.location_scale.posterior import BlockedPosterior
from clustglmm_jax.location_scale.prior import Prior
from clustglmm_jax.models.location_scale import LocationScaleStructure, StandardScale
from clustglmm_jax.models.mnix import Hyperparameters, count_psi_entries

if TYPE_CHECKING:
    from clustglmm_jax.location_scale.fit import LocationScaleFit

# Each test point has one draw, row and subject, whose data are multiplied by one of these factors,
# so that half of the points lie outside the fitted data. The points are part of the file format.
_TEST_POINT_FACTORS = np.ravel(
    [np.ones(128), np.geomspace(0.03, 30, 128) * np.resize([1, 1, 1, -1], 128)], "F"
)
_MAX_SQUARED_MODE_SHIFT = 0.05**2  # in posterior SDs


class Signature(NamedTuple):
    """What an extension computed when it was fitted.

    Attributes
    ----------
    digest, environment
        `ExtensionTrace.digest`, and a hash of the machine and libraries on which it is exact.
    outputs
        By argument of `LocationScale`, the values at the test points, which hold anywhere.
    """

    digest: str
    environment: str
    outputs: dict[str, np.ndarray]


def compute_signature(fit: "LocationScaleFit", structure: LocationScaleStructure) -> Signature:
    """Evaluate the extension of `structure` at test points taken from `fit`."""

    def select_points(values: np.ndarray) -> np.ndarray:
        return values[np.arange(len(_TEST_POINT_FACTORS)) * len(values) // len(_TEST_POINT_FACTORS)]

    def select_draws(values: Any) -> Any:
        return select_points(np.concatenate(np.asarray(values)))

    observations = fit._observations
    rows, subjects = jax.tree.map(
        lambda values: _TEST_POINT_FACTORS * select_points(values),
        (observations.columns, observations.covariates),
    )
    hyper = Hyperparameters(*(select_draws(fit.posterior[x]) for x in Hyperparameters._fields))
    unconstrained = select_draws(fit._estimate.thetas)[:, : structure.extension_size]
    with enable_float64():
        outputs = jax.device_get(
            _evaluate_extension(structure, unconstrained, hyper, rows, subjects)
        )
    libraries = [version(name) for name in ("jax", "jaxlib", "numpy", "numpyro", "scipy")]
    environment = repr((libraries, platform.node(), jax.default_backend()))
    return Signature(structure.digest, hashlib.sha256(environment.encode()).hexdigest(), outputs)


def verify_model(fit: "LocationScaleFit", model: Any) -> LocationScaleStructure:
    """Return the structure of `model`, or raise ValueError if `fit` did not come from it."""
    design = fit.design
    if getattr(model, "extension", None) is None:
        raise _create_mismatch_error("parameters=, terms= and hyperparameters=, which are missing")
    with enable_float64():
        trace = model.extension.trace_functions(len(design.terms.names))
    is_proper = model.prior != "losmix"
    for description, actual, expected in (
        ("formula", model.formula, fit.formula),
        ("subject=", model.subject, design.subject),
        ("parameter names", [*model.parameters], [*fit.mode][4:]),
        ("names of terms=", trace.added_terms, design.added_terms),
        ("columns read by terms=", {*trace.columns}, {*design.columns}),
        ("columns read by hyperparameters=", {*trace.covariates}, {*design.covariates}),
    ):
        if actual != expected:
            raise _create_mismatch_error(f"{description}: {actual!r} instead of {expected!r}")
    structure = LocationScaleStructure(is_proper, model.extension, design.added_terms, trace.digest)
    if argument := _find_changed_argument(fit, model._proper_prior, structure):
        raise _create_mismatch_error(argument)
    return structure


def _create_mismatch_error(difference: str) -> ValueError:
    return ValueError(
        f"The model differs from the fitted one in its {difference}. Attach the model that was "
        "fitted, or fit this one."
    )


def _find_changed_argument(
    fit: "LocationScaleFit", prior: Prior, structure: LocationScaleStructure
) -> str:
    if structure.is_proper != fit._structure.is_proper or (
        structure.is_proper and not _is_same_prior(prior, fit._estimate.scaling)
    ):
        return "prior="
    psi_size = count_psi_entries(len(fit.design.names))
    if fit._estimate.mode.size != structure.extension_size + psi_size:
        return "parameters="
    if (expected := fit._signature) is None:
        is_same = _has_same_mode(fit, structure)
    else:
        actual = compute_signature(fit, structure)
        for argument, values in expected.outputs.items():
            if not _is_close(actual.outputs[argument], values):
                return f"{argument}="
        is_same = actual.environment != expected.environment or actual.digest == expected.digest
    return "" if is_same else "parameters=, terms= or hyperparameters="


@jax.jit
def _evaluate_extension(structure: Any, *points: Any) -> dict[str, jax.Array]:
    extension = structure.extension

    def evaluate_point(
        unconstrained: jax.Array, hyper: Hyperparameters, row: Any, subject: Any
    ) -> Any:
        params, log_prior = extension.constrain_parameters(unconstrained)
        terms = (
            extension.terms(params, jax.tree.map(jnp.atleast_1d, row)) if extension.terms else {}
        )
        if extension.hyperparameters:
            hyper = hyper._replace(**extension.hyperparameters(params, hyper, subject))
        outputs = {
            "parameters": [log_prior, *params.values()],
            "terms": terms.values(),
            "hyperparameters": hyper,
        }
        return {
            argument: jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, values)])
            for argument, values in outputs.items()
        }

    return jax.vmap(evaluate_point)(*points)


def _is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Compare to the precision of a float32 constant, whatever the units of each output."""
    typical = np.median(np.abs(np.nan_to_num(expected[::2], posinf=0, neginf=0)), axis=0)
    return actual.shape == expected.shape and np.allclose(
        actual, expected, rtol=1e-6, atol=1e-6 * typical + 1e-300, equal_nan=True
    )


def _is_same_prior(prior: Prior, scaling: StandardScale) -> bool:
    """The scaling holds the prior. Its `omega` is 1 if the center was given, else an estimate."""
    is_center_given = scaling.omega == 1
    has_same_sds = np.array_equal(prior.sds, scaling.prior_sds)
    if not has_same_sds or (prior.centre is not None) != is_center_given:
        return False
    if prior.centre is None:
        return True
    lam, omega, nu, tau = prior.centre.values()
    if lam.shape != scaling.center.shape:
        return False
    identity = scaling.whitening.T @ omega @ scaling.whitening
    shift = (scaling.root @ lam - scaling.center) / np.hypot.reduce(
        [scaling.residual_sd, *scaling.center]
    )
    errors = [
        *(identity - np.eye(len(lam))).flat,
        *shift,
        nu / scaling.nu - 1,
        tau / scaling.tau - 1,
    ]
    return np.allclose(errors, 0, atol=1e-6)


def _has_same_mode(fit: "LocationScaleFit", structure: LocationScaleStructure) -> bool:
    """Format 1 has no signature, but only the fitted model is stationary at the saved mode."""
    estimate = fit._estimate
    if estimate.source == "nuts":  # the optimizer may not have reached a mode
        return True
    with enable_float64():
        blocks = build_blocks(structure, estimate.scaling, fit._observations)
        posterior = BlockedPosterior(structure, jax.tree.map(np.asarray, estimate.scaling), blocks)
        _, gradient, information = posterior.compute_derivatives(estimate.mode)
    return bool(abs(gradient @ np.linalg.solve(information, gradient)) < _MAX_SQUARED_MODE_SHIFT)
