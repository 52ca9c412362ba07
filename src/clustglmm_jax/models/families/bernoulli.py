"""One binomial trial, whose two values have labels."""

from clustglmm_jax.models.families.binomial import Binomial


class Bernoulli(Binomial):
    name, support = "bernoulli", "binary"
    has_trials = False
