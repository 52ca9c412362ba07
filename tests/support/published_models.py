"""The published models that tests and benchmarks fit, each with the name of its data set."""

import clustglmm_jax as cg

_SPLINE, _AGE = "bs1 + bs2 + bs3 + bs4 + bs5", "I((age - 65) / 10) + I(((age - 65) / 10)**2)"

_PSURVEY = cg.Model(
    {
        "income": cg.Outcome("gaussian", cluster="age + I(age**2)"),
        "ntrips": cg.Outcome("poisson", cluster="age"),
        "satisfaction": cg.Outcome("ordinal", cluster="age"),
    },
    subject="i",
    max_clusters=10,
    varying="cutpoints",
    priors=cg.Priors.clustglmm(precision_rate=15),
)
_MIXED_TYPE = cg.Model(
    {
        "ynum": cg.Outcome("gaussian", cluster=_SPLINE),
        "ypoi": cg.Outcome("poisson", cluster="x"),
        "ybin": cg.Outcome("bernoulli", cluster="x"),
        "yord": cg.Outcome("ordinal", cluster=_SPLINE),
        "ycat": cg.Outcome("categorical", cluster="x", random_by_level=False),
    },
    subject="i",
    clusters=2,
)
_PBC = cg.Model(
    {
        "lbili": cg.Outcome("gaussian", cluster="month", random="month"),
        "platelet": cg.Outcome("poisson", cluster="month", random="month"),
        "spiders": cg.Outcome("bernoulli", fixed="month"),
    },
    subject="id",
    clusters=2,
    varying="covariance",
)
_PAQUID = cg.Model(
    {"normMMSE": cg.Outcome("gaussian", cluster=_AGE, fixed="CEP", random=_AGE)},
    subject="ID",
    clusters=3,
    varying=(),
)

PUBLISHED_MODELS = {
    "psurvey": (_PSURVEY, "psurvey"),
    "mixed_type": (_MIXED_TYPE, "mixed_type"),
    "pbc910": (_PBC, "pbc910"),
    "pbc910_sim10x": (_PBC, "pbc910_sim10x"),
    "paquid": (_PAQUID, "paquid"),
}
