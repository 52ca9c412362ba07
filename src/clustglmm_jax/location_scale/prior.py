"""The proper prior of the hyperparameters, as a user specifies it."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from clustglmm_jax.models.mnix import Hyperparameters

# A larger center favors equal variances, and makes the intervals of subjects' σ too short.
TYPICAL_NU = 5.0

_SD_FIELDS = ("lam_sd", "log_omega_sd", "log_nu_sd", "log_tau_sd")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Prior:
    """Independent normal priors on λ, the matrix logarithm of Ω, log ν and log τ.

    With the center (λ₀, Ω₀, ν₀, τ₀), and any R such that R'R = Ω₀:

        λ ~ N(λ₀, lam_sd² τ₀ Ω₀⁻¹),    Ω = R' exp(M) R,
        log ν ~ N(log ν₀, log_nu_sd²),    log τ ~ N(log τ₀, log_tau_sd²),

    where the symmetric M has SD ``log_omega_sd`` on its diagonal and 1/√2 of that elsewhere. No
    rotation changes that distribution, so no recoding of the terms changes the posterior.

    Parameters
    ----------
    centre
        ``lam``, ``omega``, ``nu`` and ``tau`` on the data's scale, such as an earlier fit's
        ``mode``. The prior is then independent of the data. By default λ₀ is the pooled
        least-squares fit, ``lam_sd`` counts SDs of its residuals on the whitened design, Ω₀ (a
        multiple of X'X) and τ₀ are moment estimates, and ν₀ is 5.
    """

    centre: Mapping[str, Any] | None = None
    lam_sd: float = 10.0
    log_omega_sd: float = 3.0
    log_nu_sd: float = 2.0
    log_tau_sd: float = 3.0

    def __post_init__(self) -> None:
        for name in _SD_FIELDS:
            if not isinstance(sd := getattr(self, name), Real) or not 0 < float(sd) < np.inf:
                raise ValueError(f"{name} must be a positive, finite number, not {sd!r}.")
        if self.centre is not None:
            object.__setattr__(self, "centre", _validate_center(self.centre))

    @property
    def sds(self) -> np.ndarray:
        """The four SDs, in the order of the hyperparameters."""
        return np.array([getattr(self, name) for name in _SD_FIELDS], dtype=float)

    def __repr__(self) -> str:
        center = self.centre and {name: value.tolist() for name, value in self.centre.items()}
        sds = ", ".join(f"{name}={getattr(self, name):g}" for name in _SD_FIELDS)
        return f"Prior(centre={center}, {sds})"


def _validate_center(center: Mapping[str, Any]) -> dict[str, np.ndarray]:
    try:
        arrays = {name: np.array(center[name], dtype=float) for name in Hyperparameters._fields}
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(
            "centre must be a dict of numbers with the keys lam, omega, nu and tau."
        ) from error
    lam, omega, nu, tau = arrays.values()
    if lam.ndim != 1 or omega.shape != lam.shape * 2 or nu.ndim or tau.ndim:
        raise ValueError(
            f"In centre, lam, omega, nu and tau have the shapes {lam.shape}, {omega.shape}, "
            f"{nu.shape} and {tau.shape}. They must be (p,), (p, p), () and ()."
        )
    if not all(np.isfinite(array).all() for array in arrays.values()) or min(nu, tau) <= 0:
        raise ValueError("In centre, all values must be finite, and nu and tau positive.")
    if not np.allclose(omega, omega.T, atol=0) or (np.linalg.eigvalsh(omega) <= 0).any():
        raise ValueError("In centre, omega must be symmetric and positive definite.")
    return arrays
