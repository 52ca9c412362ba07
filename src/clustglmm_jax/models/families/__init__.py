"""Outcome families by name. Each has its own module; see `Family` for the interface."""

from clustglmm_jax.models.families.base import Family, FamilyParameter, Support
from clustglmm_jax.models.families.bernoulli import Bernoulli
from clustglmm_jax.models.families.binomial import Binomial
from clustglmm_jax.models.families.categorical import Categorical
from clustglmm_jax.models.families.gaussian import Gaussian
from clustglmm_jax.models.families.negative_binomial import NegativeBinomial
from clustglmm_jax.models.families.ordinal import Ordinal
from clustglmm_jax.models.families.poisson import Poisson

__all__ = ["ALIASES", "FAMILIES", "Family", "FamilyParameter", "Support", "register_family"]

FAMILIES: dict[str, Family] = {}
ALIASES = {  # clustGLMM's names
    "num": "gaussian",
    "poi": "poisson",
    "bin": "bernoulli",
    "ord": "ordinal",
    "cumulative": "ordinal",
    "cat": "categorical",
}


def register_family(family: Family) -> None:
    """Make `family` available to `Outcome`. Compiled programs know a family by its name alone."""
    if family.name in FAMILIES or family.name in ALIASES:
        raise ValueError(f"A family named {family.name!r} is already registered. Use another name.")
    FAMILIES[family.name] = family


register_family(Gaussian())
register_family(Poisson())
register_family(NegativeBinomial())
register_family(Bernoulli())
register_family(Binomial())
register_family(Ordinal())
register_family(Categorical())
