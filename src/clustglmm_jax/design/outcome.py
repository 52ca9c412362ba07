"""The specification of one outcome."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from itertools import islice
from typing import Any, Self

from clustglmm_jax._validation import validate_choice, validate_integer
from clustglmm_jax.design.formulas.parser import check_formula
from clustglmm_jax.design.responses import MAX_OUTCOME_LEVELS
from clustglmm_jax.models.families import ALIASES, FAMILIES, Family, FamilyParameter
from clustglmm_jax.models.subject_variance import NU

DEFAULT_RANDOM = "1"
_FAMILY_OPTIONS: dict[str, Callable[[Family], bool]] = {
    "random_by_level": lambda family: family.support == "nominal",
    "trials": lambda family: family.has_trials,
    "subject_variance": lambda family: family.has_sigma,
}


@dataclass(frozen=True)
class Outcome:
    """The family and formulas of one outcome.

    Parameters
    ----------
    family
        ``"gaussian"``, ``"poisson"``, ``"negative_binomial"``, ``"bernoulli"``, ``"binomial"``,
        ``"ordinal"`` or ``"categorical"``, or clustGLMM's name for one of them.
    fixed, cluster, random
        Right-hand sides for the effects that all clusters share, those that differ by cluster,
        and each subject's random effects. ``"0"`` is none. A term in both `fixed` and `cluster`
        differs by cluster. An ordinal outcome's cutpoints are its intercept. If `random` is left
        out, it is ``"1"`` plus any slopes that a fit that chooses its model finds necessary.
    offset
        A column or an expression that is added to the linear predictor, such as ``"log(days)"``
        for an exposure.
    levels
        The categories in order; the first is the baseline. By default a Categorical's order, or
        else the sorted values.
    random_by_level
        By default a categorical outcome has one set of random effects for each level but the
        baseline. With False those levels share one set, as in clustGLMM, and the fit then depends
        on which level is the baseline.
    trials
        For a binomial outcome: the column with each row's number of trials, or one number.
    subject_variance
        Give each subject its own residual variance in a Gaussian outcome. Within a cluster the
        variances are scaled inverse chi-square, with scale ``sigma²`` and ``nu`` degrees of
        freedom. If left out, it is False unless a fit that chooses its model finds it necessary.
    """

    family: str
    _: KW_ONLY
    fixed: str = "1"
    cluster: str = "1"
    random: str | None = None
    offset: str | None = None
    levels: Sequence[Any] | None = None
    random_by_level: bool | None = None
    trials: str | int | None = None
    subject_variance: bool | None = None

    def __post_init__(self) -> None:
        family = ALIASES.get(str(self.family), str(self.family))
        if family not in FAMILIES:
            raise ValueError(f"Unknown family {self.family!r}. Use one of {', '.join(FAMILIES)}.")
        object.__setattr__(self, "family", family)
        for option in ("fixed", "cluster", *["random"] * (self.random is not None)):
            object.__setattr__(self, option, check_formula(getattr(self, option)))
        if not isinstance(self.offset, str | None):
            raise ValueError(
                "offset= takes the name of a column or an expression, not a "
                f"{type(self.offset).__name__}. Add the values to the data first."
            )
        if self.levels is not None:
            if FAMILIES[family].support in ("real", "count"):
                raise ValueError(f"A {family} outcome has no levels. Drop levels=.")
            object.__setattr__(self, "levels", _validate_levels(self.levels))
        if self.random_by_level is None:
            object.__setattr__(self, "random_by_level", FAMILIES[family].support == "nominal")
        flags = "random_by_level", *["subject_variance"] * (self.subject_variance is not None)
        for option in flags:
            value = validate_choice(option, getattr(self, option), (True, False))
            object.__setattr__(self, option, bool(value))
        if not isinstance(self.trials, str | None):
            object.__setattr__(self, "trials", validate_integer("trials", self.trials, 1))
        for option, is_supported in _FAMILY_OPTIONS.items():
            if getattr(self, option) and not is_supported(FAMILIES[family]):
                names = " and ".join(name for name, x in FAMILIES.items() if is_supported(x))
                raise ValueError(f"{option}= is for {names} outcomes, not {family} ones.")
        if FAMILIES[family].has_trials and not self.trials:
            raise ValueError(
                f"A {family} outcome needs trials=, a column or a number. For one trial in each "
                "row, use the bernoulli family."
            )

    @property
    def extra_parameters(self) -> tuple[FamilyParameter, ...]:
        """The parameters that are sampled among the coefficients, on an unconstrained scale."""
        return FAMILIES[self.family].parameters + (NU,) * bool(self.subject_variance)

    def fill_defaults(self) -> Self:
        """Return this outcome with the default of every option that was left out."""
        return replace(
            self, random=self.random or DEFAULT_RANDOM, subject_variance=bool(self.subject_variance)
        )

    def describe(self) -> str:
        """Return the family, the formulas, and any option that is set."""
        formulas = [f"cluster ~ {self.cluster}", f"fixed ~ {self.fixed}"]
        formulas.append(f"random ~ {self.random or DEFAULT_RANDOM + ' + chosen slopes'}")
        options = [field.name for field in fields(self)[4:] if getattr(self, field.name)]
        if FAMILIES[self.family].support == "nominal" and not self.random_by_level:
            options.append("random_by_level")
        return "; ".join([self.family, *formulas, *(f"{k}={getattr(self, k)!r}" for k in options)])


def _validate_levels(levels: object) -> tuple[Any, ...]:
    if isinstance(levels, str | set | frozenset) or not isinstance(levels, Iterable):
        raise ValueError(f"levels= takes a list in order, not {levels!r}.")
    if len(result := tuple(islice(levels, MAX_OUTCOME_LEVELS + 1))) > MAX_OUTCOME_LEVELS:
        raise ValueError(
            f"levels= has more levels than the limit of {MAX_OUTCOME_LEVELS}. Merge levels, or "
            "use a numeric family."
        )
    return result
