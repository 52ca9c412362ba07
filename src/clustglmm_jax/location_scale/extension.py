"""What a user adds to the model: parameters, terms that depend on them, and subject covariates."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from clustglmm_jax.models.location_scale import Columns, HyperparametersFunction, TermsFunction
from clustglmm_jax.models.mnix import Hyperparameters

_RESERVED_NAMES = {*Hyperparameters._fields, "chain", "draw", "term", "term_other"}
# Some starts are shrunk toward zero, since a vague prior's draws may all be extreme.
_SHRINKAGE = np.concatenate([np.ones(8), np.geomspace(0.3, 1e-4, 12)])
_TRACE_ROW_COUNT = 256


class ExtensionTrace(NamedTuple):
    """The result of tracing the user's functions.

    Attributes
    ----------
    columns, covariates
        The names that they read, by row and by subject.
    digest
        A hash of their program and the priors', which changes with any value or helper they use.
    """

    added_terms: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    covariates: tuple[str, ...] = ()
    digest: str = ""


@dataclass(frozen=True, eq=False)
class ModelExtension:
    """The user's additions. Compiled programs are cached by its identity and its digest.

    Attributes
    ----------
    parameters
        Each parameter's NumPyro prior, or a number: the initial value, with a flat prior.
    """

    parameters: Mapping[str, Any]
    terms: TermsFunction | None
    hyperparameters: HyperparametersFunction | None

    def __post_init__(self) -> None:
        for name in ("terms", "hyperparameters"):
            if (function := getattr(self, name)) is not None and not callable(function):
                raise ValueError(f"{name}= must be a function, not {function!r}.")
            if isinstance(function, jax.stages.Wrapped):  # jit rejects a `_ColumnRecorder`
                object.__setattr__(self, name, function.__wrapped__)  # type: ignore[attr-defined]
        if self.parameters and self.terms is None and self.hyperparameters is None:
            raise ValueError("Nothing uses parameters=. Pass terms= or hyperparameters= too.")
        for name, prior in self.parameters.items():
            if not isinstance(name, str) or name in _RESERVED_NAMES:
                raise ValueError(f"A parameter cannot be named {name!r}. Choose another name.")
            if not _is_flat(prior) and (not hasattr(prior, "support") or prior.is_discrete):
                raise ValueError(
                    f"The prior of {name!r} must be a continuous NumPyro distribution, such as "
                    f"Normal(0, 1), not {prior!r}."
                )

    @property
    def flat_parameters(self) -> list[str]:
        """The parameters that have a flat prior."""
        return [name for name, prior in self.parameters.items() if _is_flat(prior)]

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each parameter on the unconstrained scale."""
        return {
            name: () if _is_flat(prior) else _get_bijection(prior).inverse_shape(prior.shape())
            for name, prior in self.parameters.items()
        }

    @property
    def size(self) -> int:
        """The number of unconstrained values."""
        return sum(map(math.prod, self.shapes.values()))

    @cached_property
    def initial_values(self) -> Float[np.ndarray, "candidates extra"]:
        """Unconstrained values from which to start: prior draws, the same in every fit."""
        keys = jax.random.split(jax.random.key(0), len(self.parameters))
        columns = [
            np.full(len(_SHRINKAGE), prior, dtype=float)
            if _is_flat(prior)
            else (
                np.array(_get_bijection(prior).inv(prior.sample(key, _SHRINKAGE.shape))).T
                * _SHRINKAGE
            ).T
            for key, prior in zip(keys, self.parameters.values(), strict=True)
        ]
        return np.unique(
            np.hstack([np.reshape(column, (len(_SHRINKAGE), -1)) for column in columns]), axis=0
        )

    def constrain_parameters(
        self, unconstrained: Float[Array, " extra"]
    ) -> tuple[dict[str, Array], Array]:
        """Return the parameters by name, and their log prior density on the unconstrained scale."""
        params, log_prior, start = {}, jnp.zeros(()), 0
        for name, shape in self.shapes.items():
            value = params[name] = unconstrained[start : start + math.prod(shape)].reshape(shape)
            start += math.prod(shape)
            if not _is_flat(prior := self.parameters[name]):
                bijection = _get_bijection(prior)
                params[name] = bijection(value)
                log_prior += prior.log_prob(params[name]).sum()
                log_prior += bijection.log_abs_det_jacobian(value, params[name]).sum()
        return params, log_prior

    def trace_functions(self, p: int) -> ExtensionTrace:
        """Trace the functions for a formula with ``p`` terms."""
        names: list[str] = []
        rows, subject = _ColumnRecorder(), _ColumnRecorder()

        # The name of this function is in the lowered text, and so in the digests of saved fits.
        def attempt(unconstrained: Array, column: Array, hyper: Hyperparameters) -> tuple:
            rows.template, subject.template = column, column[0]
            params, log_prior = self.constrain_parameters(unconstrained)
            terms: Columns = {}
            overrides: Columns = {}
            if self.terms is not None:
                terms = _validate_mapping(self.terms(params, rows), "terms", "{'name': column}")
            for name, term in terms.items():
                if jnp.shape(term) not in {(), column.shape}:
                    raise ValueError(f"The term {name!r} must have one value a row.")
            names.extend(map(str, terms))
            if self.hyperparameters is not None:
                size = p + len(names)
                lam, omega = jnp.full(size, hyper.lam), jnp.full((size, size), hyper.omega)
                hyper = hyper._replace(lam=lam, omega=omega)
                overrides = self.hyperparameters(params, hyper, subject)
                _validate_mapping(overrides, "hyperparameters", "{'nu': ...}")
            for name, value in overrides.items():
                if name not in hyper._fields or jnp.shape(value) != getattr(hyper, name).shape:
                    raise ValueError(
                        f"hyperparameters= returned {name!r} with shape {jnp.shape(value)}. "
                        "Return any of lam, omega, nu and tau, each in the shape it came in."
                    )
            return params, log_prior, list(terms.values()), dict(overrides)

        arguments = np.zeros(self.size), np.zeros(_TRACE_ROW_COUNT), Hyperparameters(*np.ones(4))
        try:
            traced = jax.jit(attempt).trace(*arguments)
        except KeyError as error:
            raise ValueError(f"{error} is not among parameters=, {[*self.parameters]}.") from error
        except jax.errors.JAXTypeError as error:
            raise ValueError(
                "terms= and hyperparameters= are compiled by JAX. Write them with jax.numpy in "
                "place of numpy or math, and jax.numpy.where in place of if."
            ) from error
        accessed_names = tuple(names), tuple(rows), tuple(subject)
        initial_values = [self.parameters[name] for name in self.flat_parameters]
        text = repr((traced.lower().as_text(), accessed_names, initial_values))
        digest = hashlib.sha256(b"".join([text.encode(), *_iterate_constants(traced.jaxpr)]))
        return ExtensionTrace(*accessed_names, digest.hexdigest())


class _ColumnRecorder(dict):
    """Creates a distinct column for each requested name, so users need not list them."""

    template: Array

    def __missing__(self, name: str) -> Array:
        self[name] = self.template + len(self)
        return self[name]


def _iterate_constants(jaxpr: Any) -> Iterator[bytes]:
    """Yield the arrays that a program closes over. Its text omits the large ones."""
    yield from (np.asarray(array).tobytes() for array in getattr(jaxpr, "consts", ()))
    for equation in jaxpr.eqns:
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                yield from _iterate_constants(inner)


def _validate_mapping(value: Any, argument: str, example: str) -> Columns:
    if not isinstance(value, Mapping):
        raise ValueError(f"{argument}= must return a dict, such as {example}.")
    return value


def _is_flat(prior: Any) -> bool:
    return isinstance(prior, int | float)


def _get_bijection(prior: Any) -> Any:
    from numpyro.distributions import biject_to

    return biject_to(prior.support)
