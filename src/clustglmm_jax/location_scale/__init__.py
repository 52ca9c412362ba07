"""The location-scale (mNIX) model, from a DataFrame to labeled results."""

from clustglmm_jax.location_scale.fit import LocationScaleFit
from clustglmm_jax.location_scale.model import LocationScale
from clustglmm_jax.location_scale.prior import Prior

__all__ = ["LocationScale", "LocationScaleFit", "Prior"]
