"""The hyperparameters of the mixture, as users set them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, Self

from clustglmm_jax.models.families import FAMILIES, Family, FamilyParameter
from clustglmm_jax.models.families.negative_binomial import DISPERSION
from clustglmm_jax.models.subject_variance import NU


@dataclass(frozen=True, kw_only=True)
class Priors:
    """Every hyperparameter of a mixture model. The defaults are weakly informative.

    Priors act on the standardized scale, unless the model has ``standardize=False``. Below, d is
    the number of random effects, τ a Gaussian outcome's precision, and Σ the random effects'
    covariance.

    Parameters
    ----------
    gaussian_cluster_sd, gaussian_fixed_sd, poisson_cluster_sd, ... : float
        SD of the normal prior on each coefficient, by family, in the cluster and the shared part.
    scale_by_sigma : bool
        Multiply `gaussian_cluster_sd` by the residual SD.
    precision_shape, precision_rate : float
        τ ~ Gamma(shape, rate). A rate of None is learned, one for each outcome.
    precision_rate_shape, precision_rate_rate : float
        The gamma prior of a learned rate (Richardson and Green 1997).
    dispersion_median, dispersion_log_sd, nu_median, nu_log_sd : float
        The log-normal priors of a negative binomial's dispersion, and of the degrees of freedom
        of subjects' variances.
    cutpoint_gap_log_sd : float
        A gap between cutpoints is log-normal with median m, and with this log SD over √(1 + m).
        A central weighted mean of the cutpoints has the prior of an intercept. With `whiten` both
        are centered on the levels' observed frequencies, and otherwise on equal ones.
    cutpoint_concentration : float, optional
        Replaces that prior by a Dirichlet on the category probabilities at η = 0. It counts like
        this many observations of every level, which outweighs the data on rare levels.
    covariance_df : float
        Σ⁻¹ ~ Wishart(covariance_df + d, Q).
    covariance_scale, covariance_scale_df, diagonal_scale : float, float, bool
        With `diagonal_scale`, Q⁻¹ is diagonal, and each entry is covariance_scale times a χ² with
        covariance_scale_df degrees of freedom. At one, each SD is half-t (Huang and Wand 2013).
        Otherwise Q⁻¹ ~ Wishart(covariance_scale_df + d, covariance_scale·I).
    e0_shape, e0_rate : float, optional
        The weights are Dirichlet(e0) with e0 ~ Gamma(shape, rate). Left out, they are 1 and 100 in
        a sparse mixture, and 4 and 1 for a given number of clusters.
    whiten : bool
        Make the design's columns orthogonal and center every intercept on the data, so that the
        origin of a covariate and the order of a categorical outcome's levels do not matter.
        Otherwise columns are standardized one by one.
    """

    gaussian_cluster_sd: float = FAMILIES["gaussian"].cluster_sd
    gaussian_fixed_sd: float = FAMILIES["gaussian"].fixed_sd
    poisson_cluster_sd: float = FAMILIES["poisson"].cluster_sd
    poisson_fixed_sd: float = FAMILIES["poisson"].fixed_sd
    negative_binomial_cluster_sd: float = FAMILIES["negative_binomial"].cluster_sd
    negative_binomial_fixed_sd: float = FAMILIES["negative_binomial"].fixed_sd
    bernoulli_cluster_sd: float = FAMILIES["bernoulli"].cluster_sd
    bernoulli_fixed_sd: float = FAMILIES["bernoulli"].fixed_sd
    binomial_cluster_sd: float = FAMILIES["binomial"].cluster_sd
    binomial_fixed_sd: float = FAMILIES["binomial"].fixed_sd
    ordinal_cluster_sd: float = FAMILIES["ordinal"].cluster_sd
    ordinal_fixed_sd: float = FAMILIES["ordinal"].fixed_sd
    categorical_cluster_sd: float = FAMILIES["categorical"].cluster_sd
    categorical_fixed_sd: float = FAMILIES["categorical"].fixed_sd
    scale_by_sigma: bool = False
    precision_shape: float = 2.0
    precision_rate: float | None = None
    precision_rate_shape: float = 0.2
    precision_rate_rate: float = 0.3
    dispersion_median: float = DISPERSION.prior_median
    dispersion_log_sd: float = DISPERSION.prior_sd
    nu_median: float = NU.prior_median
    nu_log_sd: float = NU.prior_sd
    cutpoint_gap_log_sd: float = 1.0
    cutpoint_concentration: float | None = None
    covariance_df: float = 1.0
    covariance_scale: float = 10.0
    covariance_scale_df: float = 1.0
    diagonal_scale: bool = True
    e0_shape: float | None = None
    e0_rate: float | None = None
    whiten: bool = True

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(field.default, bool):
                if not isinstance(value, bool):
                    raise ValueError(f"Priors: {field.name} must be True or False, not {value!r}.")
            elif value is not None or field.default is not None:
                if not (isinstance(value, Real) and 0 < float(value) < math.inf):
                    raise ValueError(
                        f"Priors: {field.name} must be a positive, finite number, not {value!r}."
                    )
                object.__setattr__(self, field.name, float(value))

    @classmethod
    def clustglmm(cls, **changes: Any) -> Self:
        """Return the priors of the R package clustGLMM, with any `changes`.

        Use them to reproduce its results. They can outweigh the data: see docs/model.md.
        """
        scales = [f.name for f in fields(cls) if f.name.endswith(("_cluster_sd", "_fixed_sd"))]
        values: dict[str, Any] = dict.fromkeys(scales, 1.0)
        values |= {
            "scale_by_sigma": True,
            "precision_shape": 1.0,
            "precision_rate": 10.0,
            "cutpoint_concentration": 1.0,
            "covariance_scale": 100.0,
            "diagonal_scale": False,
            "whiten": False,
        }
        return cls(**values | changes)

    def get_coefficient_sds(self, family: Family) -> tuple[float, float]:
        """Return the prior SDs of the cluster and the fixed terms: fields, or else the family's."""
        cluster_sd = getattr(self, f"{family.name}_cluster_sd", family.cluster_sd)
        return cluster_sd, getattr(self, f"{family.name}_fixed_sd", family.fixed_sd)

    def get_parameter_prior(self, parameter: FamilyParameter) -> tuple[float, float]:
        """Return the median and the unconstrained SD: fields, or else the parameter's defaults."""
        return (
            getattr(self, f"{parameter.name}_median", parameter.prior_median),
            getattr(self, f"{parameter.name}_log_sd", parameter.prior_sd),
        )

    def get_e0_prior(self, *, sparse: bool) -> tuple[float, float]:
        """Return the shape and rate of e0's prior."""
        shape, rate = (1.0, 100.0) if sparse else (4.0, 1.0)
        return self.e0_shape or shape, self.e0_rate or rate

    def describe(
        self, families: Iterable[Family], parameters: Iterable[FamilyParameter], *, sparse: bool
    ) -> list[str]:
        """Return one line for each prior that these `families` and extra `parameters` use."""
        lines = []
        for family in dict.fromkeys(families):
            cluster_sd, fixed_sd = self.get_coefficient_sds(family)
            unit = " sigma" * (family.has_sigma and self.scale_by_sigma)
            sds = f"{cluster_sd:g}{unit} (cluster), {fixed_sd:g} (fixed)"
            lines.append(f"{family.name} coefficients: normal, SD {sds}")
            if family.has_sigma:
                rate = f"rate ~ Gamma({self.precision_rate_shape:g}, {self.precision_rate_rate:g})"
                rate = rate if self.precision_rate is None else f"{self.precision_rate:g}"
                lines.append(f"1/sigma^2: Gamma({self.precision_shape:g}, {rate})")
            if family.support == "ordered":
                concentration, log_sd = self.cutpoint_concentration, self.cutpoint_gap_log_sd
                if concentration is None:
                    lines.append(f"cutpoint gaps: log-normal, log SD up to {log_sd:g}")
                else:
                    lines.append(f"cutpoints: Dirichlet({concentration:g}) on the categories")
        for parameter in dict.fromkeys(parameters):
            median, sd = self.get_parameter_prior(parameter)
            link = {"real": "", "positive": "log", "between 0 and 1": "logit"}[parameter.constraint]
            distribution, sd_name = (f"{link}-normal", f"{link} SD") if link else ("normal", "SD")
            lines.append(f"{parameter.name}: {distribution}, median {median:g}, {sd_name} {sd:g}")
        scale = f"Wishart({self.covariance_scale_df:g} + d, {self.covariance_scale:g} I)"
        if self.diagonal_scale:
            scale = f"diagonal, {self.covariance_scale:g} chi2({self.covariance_scale_df:g})"
        return [
            *lines,
            f"inverse covariance: Wishart({self.covariance_df:g} + d, Q); inverse Q: {scale}",
            "weights: Dirichlet(e0); e0 ~ Gamma({:g}, {:g})".format(
                *self.get_e0_prior(sparse=sparse)
            ),
        ]
