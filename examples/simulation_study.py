"""A simulation study and a bootstrap of subjects, each as one batch and one table."""

import numpy as np
import pandas as pd

import clustglmm_jax as cg

model = cg.Model({"y": cg.Outcome("gaussian", cluster="time")}, subject="id", clusters=2)
visits = pd.DataFrame({"id": np.arange(100).repeat(5), "time": np.tile(range(5), 100)})
truth = {
    "weights": [0.5, 0.5],  # so the numbering by weight differs from fit to fit
    "beta_y": [[0, 1], [1, -0.5]],
    "sigma_y": [1, 1],
    "random_cov": [[1]],
}

# Bias and coverage of every parameter.
datasets = {seed: model.simulate(visits, truth, seed=seed)[0] for seed in range(40)}
fits = model.fit_many(datasets)
study = fits.summary(reference=truth)
study["error"] = study["mean"] - study["reference"]
study["covered"] = study["reference"].between(study["lower"], study["upper"])
print(study.groupby("parameter", sort=False)[["error", "covered", "converged"]].mean().round(2))

# Bootstrap standard errors for one data set, beside its posterior SDs.
samples = cg.resample_subjects(datasets[0], 40, subject="id")
bootstrap = model.fit_many(samples).summary(reference=fits[0])
errors = fits[0].summary()[["sd"]].assign(bootstrap=bootstrap.groupby("parameter")["mean"].std())
print(errors.round(3))
