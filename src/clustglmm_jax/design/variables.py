"""Convert between the sampler's standardized arrays and the named variables that users see."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from clustglmm_jax.design.design import Design
from clustglmm_jax.design.regression import Regression
from clustglmm_jax.models.families import FamilyParameter
from clustglmm_jax.models.parameters import Draws


class Variable(NamedTuple):
    """A variable of the posterior."""

    name: str
    kind: str
    outcome: str | None
    has_cluster_axis: bool  # which comes before those of `coords`
    coords: dict[str, list[Any]]
    parameter: FamilyParameter | None = None  # set if it is one of the outcome's extra parameters

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.coords.values()))

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))


def list_variables(design: Design) -> list[Variable]:
    """List every variable that has at least one element, in the order that tables show them."""
    result = [Variable("weights", "weights", None, True, {})]
    for regression in design.regressions:
        result += _list_coefficient_variables(design, regression)
        if regression.family.has_sigma:
            name, is_specific = regression.name, "sigma" in design.varying
            result.append(Variable(f"sigma_{name}", "sigma", name, is_specific, {}))
    is_specific, effects = "covariance" in design.varying, design.effect_names
    for name in ("random_sd", "random_cov", "random_corr"):
        dims = ["effect"] if name == "random_sd" else ["effect", "effect_other"]
        result.append(Variable(name, name, None, is_specific, dict.fromkeys(dims, effects)))
    return [variable for variable in result if variable.size]


def to_data_scale(design: Design, draws: Draws) -> dict[str, np.ndarray]:
    """Back-transform standardized draws. Shared variables lose their cluster axis."""
    values = {"weights": draws.weights}
    structure = design.build_structure(1)
    for outcome, regression in enumerate(design.regressions):
        slots = structure.outcomes[outcome]
        origin, matrix = regression.coefficient_map
        indices = [*slots.coefficients, *slots.cutpoints]
        remaining = origin + draws.coefficients[..., indices] @ matrix.T
        for variable in _list_coefficient_variables(design, regression):
            block, remaining = np.split(remaining, [variable.size], axis=-1)
            block = variable.parameter.constrain(block) if variable.parameter else block
            values[variable.name] = block.reshape(*block.shape[:-1], *variable.shape)
        unit = regression.scaling.unit
        values[f"sigma_{regression.name}"] = unit / np.sqrt(draws.precision[..., outcome])

    covariance = design.effect_map @ np.linalg.inv(draws.random_precision) @ design.effect_map.T
    values |= decompose_covariance((covariance + covariance.mT) / 2)
    cluster_axis = draws.weights.ndim - 1
    return {
        v.name: values[v.name] if v.has_cluster_axis else values[v.name].take(0, cluster_axis)
        for v in list_variables(design)
    }


def decompose_covariance(covariance: Float[np.ndarray, "*draw d d"]) -> dict[str, np.ndarray]:
    """Return the variables of the random effects' distribution."""
    sd = np.sqrt(np.diagonal(covariance, axis1=-2, axis2=-1))
    correlation = np.where(np.eye(sd.shape[-1]), 1.0, covariance / sd[..., None] / sd[..., None, :])
    return {"random_sd": sd, "random_cov": covariance, "random_corr": correlation}


def from_data_scale(design: Design, params: Mapping[str, Any]) -> Draws:
    """Check one draw that a user has given, and standardize it."""
    values = _validate_params(design, params)
    count = len(values["weights"])
    structure = design.build_structure(count)
    coefficients = np.zeros((count, structure.coefficient_count))
    precision = np.ones((structure.count_copies("sigma"), len(structure.outcomes)))
    for outcome, regression in enumerate(design.regressions):
        slots = structure.outcomes[outcome]
        blocks = [
            np.broadcast_to(values[v.name].reshape(-1, v.size), (count, v.size))
            for v in _list_coefficient_variables(design, regression)
            if v.size
        ]
        for index, parameter in enumerate(
            regression.outcome.extra_parameters, -regression.extra_count
        ):
            blocks[index] = parameter.unconstrain(blocks[index])
        if blocks:
            origin, matrix = regression.coefficient_map
            norms = abs(matrix).max(1)
            inverse = np.linalg.pinv(matrix / norms[:, None], rtol=0)
            solution = inverse @ ((np.hstack(blocks) - origin) / norms).T
            coefficients[:, [*slots.coefficients, *slots.cutpoints]] = solution.T
        if regression.family.has_sigma:
            sigma = values[f"sigma_{regression.name}"]
            precision[:, outcome] = (regression.scaling.unit / sigma) ** 2
    shape = (structure.count_copies("covariance"), structure.effect_count, structure.effect_count)
    covariance = values.get("random_cov", np.zeros(shape)).reshape(shape)
    random_precision = design.effect_map.T @ np.linalg.inv(covariance) @ design.effect_map
    return Draws(values["weights"], coefficients, precision, random_precision)


def _list_coefficient_variables(design: Design, regression: Regression) -> list[Variable]:
    """List the variables that `Regression.coefficient_map` gives, in its order."""
    name, levels = regression.name, list(regression.levels or ())
    by_level = {f"{name}_level": levels[1:]} if regression.support == "nominal" else {}
    cutpoint_names = [f"{levels[k]}|{levels[k + 1]}" for k in range(regression.cutpoint_count)]
    rows: list[tuple[str, bool, dict[str, list[Any]]]] = [
        ("beta", True, {f"{name}_term": list(regression.cluster_terms)} | by_level),
        ("fixed", False, {f"{name}_fixed_term": list(regression.fixed.names)} | by_level),
        ("cutpoints", "cutpoints" in design.varying, {f"{name}_cut": cutpoint_names}),
    ]
    return [
        Variable(f"{kind}_{name}", kind, name, is_specific, coords)
        for kind, is_specific, coords in rows
    ] + [
        Variable(f"{x.name}_{name}", x.name, name, x.varies_with in design.varying, {}, x)
        for x in regression.outcome.extra_parameters
    ]


def _validate_params(design: Design, params: Mapping[str, Any]) -> dict[str, np.ndarray]:
    if not isinstance(params, Mapping):
        raise ValueError(
            f"params must map variable names to arrays, not be a {type(params).__name__}."
        )
    known = list_variables(design)
    required = [v for v in known if v.kind not in ("random_sd", "random_corr")]
    names = [v.name for v in required]
    if missing := [name for name in names if name not in params]:
        raise ValueError(f"params lacks {missing}. This model needs {names}.")
    if extra := [k for k in params if k not in [v.name for v in known] and np.size(params[k])]:
        raise ValueError(f"params has {extra}, but this model takes only {names}.")

    values = {}
    count = np.size(params["weights"])
    for variable in required:
        name, has_cluster_axis = variable.name, variable.has_cluster_axis
        try:
            value = np.asarray(params[name], dtype=float)
        except (TypeError, ValueError) as error:
            raise ValueError(f"params[{name!r}] must be an array of numbers: {error}") from error
        shape = (count,) * has_cluster_axis + variable.shape
        if value.shape != shape:
            axes = ["cluster"] * has_cluster_axis + [f"{k} {v}" for k, v in variable.coords.items()]
            raise ValueError(
                f"params[{name!r}] has shape {value.shape}, but needs {shape}: "
                f"{' by '.join(axes) or 'one number'}."
            )
        if constraint := _find_violated_constraint(variable, value):
            raise ValueError(f"params[{name!r}] must be {constraint}, but is {value.tolist()}.")
        values[name] = value
    return values | {"weights": values["weights"] / values["weights"].sum()}


def _find_violated_constraint(variable: Variable, value: np.ndarray) -> str | None:
    kind, parameter = variable.kind, variable.parameter
    if not np.isfinite(value).all():
        return "finite"
    if kind == "weights" and ((value < 0).any() or abs(value.sum() - 1) > 1e-3):
        return "non-negative with sum 1"
    if parameter and not np.isfinite(parameter.unconstrain(value)).all():
        return parameter.constraint
    if kind == "sigma" and (value <= 0).any():
        return "positive"
    if kind == "cutpoints" and (np.diff(value) <= 0).any():
        return "increasing"
    if kind == "random_cov":
        variances = np.diagonal(value, axis1=-2, axis2=-1)
        scale = np.sqrt(abs(variances[..., None] * variances[..., None, :])) + 1e-300
        scaled = value / scale
        if not np.allclose(scaled, value.mT / scale) or np.linalg.eigvalsh(scaled).min() <= 0:
            return "symmetric and positive definite (for no random effects, use random='0')"
    return None
