"""The marginal posterior of the hyperparameters, in pure JAX and on a standard scale.

The design is whitened and the outcome has its pooled fit subtracted, so that the coordinates
θ = (extension's parameters, λ, Ω, log ν, log τ) are of order one whatever the units.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from clustglmm_jax.models import mnix
from clustglmm_jax.models.mnix import Hyperparameters, Statistics

_SQUARING_COUNT = 12

Columns = Mapping[str, Any]
TermsFunction = Callable[[Columns, Columns], Columns]
HyperparametersFunction = Callable[[Columns, Hyperparameters, Columns], Columns]


class ExtensionProtocol(Protocol):
    """The added parameters and functions that the density reads. It must be hashable."""

    @property
    def parameters(self) -> Mapping[str, Any]: ...

    @property
    def terms(self) -> TermsFunction | None: ...

    @property
    def hyperparameters(self) -> HyperparametersFunction | None: ...

    @property
    def size(self) -> int: ...

    @property
    def initial_values(self) -> Float[np.ndarray, "candidates extra"]: ...

    def constrain_parameters(
        self, unconstrained: Float[Array, " extra"]
    ) -> tuple[dict[str, Array], Array]: ...


@jax.tree_util.register_static
@dataclass(frozen=True)
class LocationScaleStructure:
    """What a compiled program depends on, beyond the shapes of its arrays.

    Attributes
    ----------
    is_proper
        Whether the prior is a `Prior`, which is normal in θ, rather than losmix's.
    digest
        Of what the extension computed when the fit began; see `ExtensionTrace`.
    """

    is_proper: bool
    extension: ExtensionProtocol | None = None
    added_terms: tuple[str, ...] = ()
    digest: str = ""

    @property
    def extension_size(self) -> int:
        """The number of leading coordinates that belong to the extension."""
        return self.extension.size if self.extension else 0

    @property
    def has_subject_priors(self) -> bool:
        """Whether the extension changes the hyperparameters of each subject."""
        return self.extension is not None and self.extension.hyperparameters is not None


class StandardScale(NamedTuple):
    """The standard scale, on which θ = 0 is the prior's center.

    It is estimated from the data as described below, unless the prior specifies a center.

    Attributes
    ----------
    root, whitening
        The upper triangular R with X'X / rows = R'R, and its inverse.
    center, residual_sd
        The pooled least-squares coefficients on the whitened design, and their residual SD.
    omega, nu, tau
        Typical values: ``omega`` times the identity is the whitened Ω.
    prior_sds
        The prior's SDs of the coordinates of λ, Ω, ν and τ.
    """

    root: Float[np.ndarray, "p p"]
    whitening: Float[np.ndarray, "p p"]
    center: Float[np.ndarray, " p"]
    residual_sd: float
    omega: float
    nu: float
    tau: float
    prior_sds: Float[np.ndarray, " 4"]


class PaddedRows(NamedTuple):
    """Padded rows. In the padding, ``subject`` equals the block size."""

    y: Float[Array, " rows"]
    X: Float[Array, "rows terms"]
    columns: dict[str, Float[Array, " rows"]]
    subject: Int[Array, " rows"]


class SubjectBlock(NamedTuple):
    """A fixed number of subjects, padded with subjects that have no rows.

    Attributes
    ----------
    data
        Their rows if the design depends on parameters, else only their statistics.
    mask
        1 for a subject and 0 for padding.
    prior_fraction
        The fraction of the log prior that this block contributes.
    """

    data: PaddedRows | Statistics
    covariates: dict[str, Float[Array, " subjects"]]
    mask: Float[Array, " subjects"]
    prior_fraction: Float[np.ndarray, ""]


def compute_log_posterior(
    structure: LocationScaleStructure, scaling: StandardScale, block: SubjectBlock, theta: Array
) -> Array:
    """Compute this block's term of the unnormalized log posterior density of θ."""
    log_likelihood = compute_log_likelihoods(structure, scaling, block, theta) @ block.mask
    return log_likelihood + block.prior_fraction * _compute_log_prior(structure, scaling, theta)


def compute_log_likelihoods(
    structure: LocationScaleStructure, scaling: StandardScale, block: SubjectBlock, theta: Array
) -> Float[Array, " subjects"]:
    """Compute each subject's marginal log-likelihood, which the scaling leaves unchanged."""
    return mnix.log_marginal(
        compute_subject_priors(structure, scaling, block, theta),
        compute_statistics(structure, scaling, block, theta),
    )


def compute_subject_posteriors(
    structure: LocationScaleStructure, scaling: StandardScale, block: SubjectBlock, theta: Array
) -> Hyperparameters:
    """Compute each subject's conditional posterior, on the standard scale."""
    return mnix.update(
        compute_subject_priors(structure, scaling, block, theta),
        compute_statistics(structure, scaling, block, theta),
    )


def compute_statistics(
    structure: LocationScaleStructure, scaling: StandardScale, block: SubjectBlock, theta: Array
) -> Statistics:
    """Compute each subject's sufficient statistics, on the standard scale."""
    if isinstance(block.data, Statistics):
        return block.data
    rows = block.data
    X = build_design_matrix(structure, rows.X, rows.columns, theta) @ scaling.whitening
    # The formula's columns go first and alone, so that the rounding error of a huge mean does not
    # change with the parameters.
    formula_term_count = rows.X.shape[1]
    y = (
        rows.y
        - X[:, :formula_term_count] @ scaling.center[:formula_term_count]
        - X[:, formula_term_count:] @ scaling.center[formula_term_count:]
    )
    return mnix.sufficient_statistics(y, X, rows.subject, len(block.mask))


def build_design_matrix(
    structure: LocationScaleStructure, X: Any, columns: dict[str, Any], theta: Array
) -> Array:
    """Append the extension's terms to the formula's."""
    if structure.extension is None or structure.extension.terms is None:
        return X
    terms = structure.extension.terms(_unpack_extension(structure, theta)[0], columns)
    return jnp.column_stack([X, *(jnp.broadcast_to(term, len(X)) for term in terms.values())])


def compute_subject_priors(
    structure: LocationScaleStructure, scaling: StandardScale, block: SubjectBlock, theta: Array
) -> Hyperparameters:
    """Compute the population's mNIX distribution, as the extension changes it for each subject."""
    standard = _unpack_hyperparameters(structure, scaling, theta)
    if structure.extension is None or (transform := structure.extension.hyperparameters) is None:
        return standard
    params, hyper = (
        _unpack_extension(structure, theta)[0],
        _transform_to_data_scale(scaling, standard),
    )
    overrides = jax.vmap(
        lambda subject: dict(transform(params, hyper, subject)), axis_size=len(block.mask)
    )(block.covariates)
    # Transform only the difference: a round trip loses precision in an ill-conditioned design.
    if "lam" in overrides:
        overrides["lam"] = standard.lam + (overrides["lam"] - hyper.lam) @ scaling.root.T
    if "omega" in overrides:
        difference = overrides["omega"] - hyper.omega
        overrides["omega"] = standard.omega + scaling.whitening.T @ difference @ scaling.whitening
    return standard._replace(**overrides)


def unpack_theta(
    structure: LocationScaleStructure, scaling: StandardScale, theta: Array
) -> dict[str, Array]:
    """Return all parameters by name, on the data's scale."""
    hyper = _transform_to_data_scale(scaling, _unpack_hyperparameters(structure, scaling, theta))
    return hyper._asdict() | _unpack_extension(structure, theta)[0]


def pack_theta(
    structure: LocationScaleStructure,
    scaling: StandardScale,
    extension_theta: np.ndarray,
    standard: tuple,
) -> Float[np.ndarray, " theta"]:
    """Find θ for (λ, Ω, ν, τ) on the standard scale."""
    lam, omega, nu, tau = map(np.asarray, standard)
    rows, columns = np.tril_indices(len(lam))
    if structure.is_proper:
        eigenvalues, eigenvectors = np.linalg.eigh(omega / scaling.omega)
        entries = ((eigenvectors * np.log(eigenvalues)) @ eigenvectors.T)[
            rows, columns
        ] * _get_entry_weights(len(lam))
    else:
        # `mnix.to_log_cholesky` in NumPy, which compiles nothing.
        entries = np.linalg.cholesky(omega / scaling.omega)[rows, columns]
        entries[rows == columns] = np.log(entries[rows == columns])
    logs = np.log([nu / scaling.nu, tau / scaling.tau])
    return np.concatenate([extension_theta, lam / scaling.residual_sd, entries, logs])


def _unpack_hyperparameters(
    structure: LocationScaleStructure, scaling: StandardScale, theta: Array
) -> Hyperparameters:
    p = len(scaling.center)
    lam, entries, logs = jnp.split(
        theta[structure.extension_size :], [p, mnix.count_psi_entries(p) - 2]
    )
    if not structure.is_proper:
        omega = mnix.from_log_cholesky(entries)
    else:
        omega = _exponentiate_matrix(mnix.fill_symmetric(entries / _get_entry_weights(p)))
    nu, tau = jnp.exp(logs)
    return Hyperparameters(
        scaling.residual_sd * lam, scaling.omega * omega, scaling.nu * nu, scaling.tau * tau
    )


def _compute_log_prior(
    structure: LocationScaleStructure, scaling: StandardScale, theta: Array
) -> Array:
    p = len(scaling.center)
    psi, log_prior = theta[structure.extension_size :], _unpack_extension(structure, theta)[1]
    if not structure.is_proper:
        # R is triangular, so whitening multiplies each U_jj by a constant: the mode is losmix's.
        return log_prior + mnix.log_cholesky_prior(psi[p:-2])
    sd = scaling.prior_sds[np.repeat(range(4), [p, len(psi) - p - 2, 1, 1])]
    return log_prior - jnp.sum((psi / sd) ** 2) / 2


def _unpack_extension(
    structure: LocationScaleStructure, theta: Array
) -> tuple[dict[str, Array], Any]:
    if structure.extension is None:
        return {}, 0.0
    return structure.extension.constrain_parameters(theta[: structure.extension_size])


def _transform_to_data_scale(scaling: StandardScale, standard: Hyperparameters) -> Hyperparameters:
    return standard._replace(
        lam=scaling.whitening @ (scaling.center + standard.lam),
        omega=scaling.root.T @ standard.omega @ scaling.root,
    )


def _get_entry_weights(p: int) -> np.ndarray:
    """Weight off-diagonal entries by √2, so that recoding the design only rotates θ."""
    rows, columns = np.tril_indices(p)
    return np.where(rows == columns, 1, np.sqrt(2))


def _exponentiate_matrix(matrix: Float[Array, "p p"]) -> Float[Array, "p p"]:
    """Exponentiate a symmetric matrix by squaring, to about 1e-8 times its norm cubed.

    As a choice of coordinates it need only be smooth, positive definite and equivariant.
    ``expm`` takes seconds to compile, and ``eigh`` has no derivative at equal eigenvalues.
    """
    scaled = matrix / 2**_SQUARING_COUNT
    start = np.eye(len(matrix)) + scaled + scaled @ scaled / 2
    return jax.lax.fori_loop(0, _SQUARING_COUNT, lambda _, power: power @ power, start)
