"""Graduates' careers: every step of a cluster analysis, on a simulated survey.

Run it as ``python examples/survey.py``. The steps are those of the clustGLMM vignette.
"""

import tempfile
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import pandas as pd

import clustglmm_jax as cg

# ---- The data: three outcomes with a few gaps, in which no groups are to be seen

data = cg.datasets.survey()
outcomes = ["salary", "sick_days", "outlook"]
print(data.head(), end="\n\n")
cg.plots.observed(data, outcomes, "years", subject="person")

# ---- A sparse mixture, which finds the number of clusters

model = cg.Model(
    {
        "salary": cg.Outcome("gaussian", cluster="years + I(years**2)", fixed="city"),
        "sick_days": cg.Outcome("poisson", cluster="years"),
        "outlook": cg.Outcome("ordinal", cluster="years"),
    },
    subject="person",
    max_clusters=10,
)
fit = model.fit(data, keep="labels").resume(100)
print(model, fit, sep="\n\n", end="\n\n")

# ---- Diagnostics. The clusters are already identified, within and across chains

print(fit.chains, end="\n\n")
cg.plots.occupancy(fit)
cg.plots.number_of_clusters(fit)
az.plot_trace(fit.idata, var_names=["sigma_salary"])
az.plot_autocorr(fit.idata, var_names=["fixed_salary"])

# ---- Parameters, as tables, figures and draws

print(fit.summary(outcome="sick_days", cluster=1).round(3), end="\n\n")
print(fit.summary(kind="weights").round(3), end="\n\n")
cg.plots.parameters(fit, "beta_salary")
slopes = fit.posterior["beta_sick_days"].sel(sick_days_term="years")
rising = float((slopes.sel(cluster=3) > slopes.sel(cluster=1)).mean())
print(f"Sick days rise faster in cluster 3 than in 1 with probability {rising:.2f}")
print("First labels of person 2:", fit.posterior["labels"].sel(subject=2)[0, :10].to_numpy())

# ---- Missing answers, and predictions by cluster

print("", fit.impute().head(), sep="\n", end="\n\n")
grid = pd.DataFrame({"years": [0, 6, 12]})
for kind in ("link", "typical", "mean", "observation"):
    print(kind, fit.predict(grid, "sick_days", kind=kind).tail(3).round(2), sep="\n", end="\n\n")
cg.plots.trajectories(fit)
cg.plots.trajectories(fit, "sick_days", kind="observation")

# ---- Classification: from sampled labels, then with the random effects integrated out

sampled = fit.assignments["cluster"]
print(pd.crosstab(data.groupby("person")["group"].first(), sampled), end="\n\n")
clustered = data.assign(cluster=data["person"].map(sampled))
cg.plots.observed(clustered, outcomes, "years", subject="person", group="cluster")
print(fit.relabel([3, 2, 1]).assignments["cluster"].value_counts(), end="\n\n")

integrated = fit.classify()
print(pd.crosstab(sampled, integrated.assignments["cluster"].rename("integrated")))
print(f"Mean deviance: {float(integrated.deviance.mean()):.1f}", fit.loo(), sep="\n\n")
cg.plots.certainty(integrated)
cg.plots.probabilities(integrated)

# ---- A new respondent, classified after each interview by a fit that was saved and loaded

with tempfile.TemporaryDirectory() as folder:
    fit.save(Path(folder) / "survey.nc")
    loaded = cg.load(Path(folder) / "survey.nc")
newcomer = pd.DataFrame(
    {
        "person": "new",
        "city": 1,
        "years": [1, 3, 5, 7, 9],
        "salary": [40, 45, 50, 49, 48],
        "sick_days": [2, 2, 3, None, 7],
        "outlook": ["bright", "mixed", "mixed", "gloomy", "gloomy"],
    }
)
print(loaded.classify(newcomer, dynamic=True, time="years").probabilities.round(2), end="\n\n")
print(loaded.predict(newcomer.tail(1).assign(years=11), "salary", given=newcomer).round(1))
cg.plots.dynamic_probabilities(loaded, newcomer, "years")
plt.show()
