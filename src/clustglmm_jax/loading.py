"""Open a saved fit of either model."""

import os
from collections.abc import Callable

from clustglmm_jax.io import container, mixture_file
from clustglmm_jax.location_scale import LocationScaleFit
from clustglmm_jax.mixture.fit import Fit
from clustglmm_jax.mixture.model import Model


def load(path: str | os.PathLike[str]) -> Fit | LocationScaleFit:
    """Read a file that a fit's ``save`` wrote. No code in the file is ever run."""
    builders: dict[str, Callable[..., Fit | LocationScaleFit]] = {
        mixture_file.KIND: Model.build_saved_fit,
        LocationScaleFit.KIND: LocationScaleFit.from_stored,
    }
    return container.load_file(path, builders)
