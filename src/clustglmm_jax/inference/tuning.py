"""The kernels' tuning parameters, which warm-up adapts."""

from typing import NamedTuple

from jaxtyping import Bool, Float, Int

from clustglmm_jax._jax.linalg import AnyArray


class Surrogate(NamedTuple):
    """Each subject's kernels as a quadratic, ``constant + linear'φ − ½ φ' curvature φ``.

    It is exact for Gaussian outcomes. For the others it only affects proposals.
    """

    constant: Float[AnyArray, "outcome subject"]
    linear: Float[AnyArray, "position subject"]
    curvature: Float[AnyArray, "pair subject"]
    center: Float[AnyArray, "position subject"]  # the expansion point
    gaps: Float[AnyArray, "coefficient subject"]  # between the cutpoints at that point


class ModeApproximations(NamedTuple):
    """A normal distribution for each region of the posterior, between which a chain jumps."""

    means: Float[AnyArray, "mode coordinate"]
    roots: Float[AnyArray, "mode coordinate coordinate"]  # Cholesky factors of the covariances
    inverse_roots: Float[AnyArray, "mode coordinate coordinate"]


class HMCParameters(NamedTuple):
    """The trajectories of the collapsed move. An empty `basis` leaves it out of the program.

    A sparse mixture's `basis` covers only the number of components that were filled in warm-up.
    """

    basis: Float[AnyArray, "coordinate direction"]  # in which the curvature is the identity
    step_size: Float[AnyArray, ""]
    step_count: Int[AnyArray, ""]  # 0 skips the move
    modes: ModeApproximations | None = None


class Tuning(NamedTuple):
    """The parameters that warm-up adapts. They are constant afterwards."""

    surrogate: Surrogate
    step_sizes: Float[AnyArray, "stage component"]
    accept_if_improved: Bool[AnyArray, ""]  # not reversible; only for the mode search
    has_fixed_labels: Bool[AnyArray, ""]
    hmc: HMCParameters
