"""Patients who differ in how fast their blood pressure falls, and in how much it fluctuates.

Run it as ``python examples/location_scale.py``.
"""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pandas as pd

import clustglmm_jax as cg

rng = np.random.default_rng(0)
patient, week = np.divmod(np.arange(30 * 12), 12)
sigma = np.sqrt(16 * 8 / rng.chisquare(8, 30))
final, excess = rng.normal(130, 1.5 * sigma), rng.normal(25, 2 * sigma)
pressure = rng.normal(final[patient] + excess[patient] * np.exp(-0.4 * week), sigma[patient])
data = pd.DataFrame({"patient": patient, "week": week, "pressure": pressure})

# A straight line and a residual SD for each patient.
lines = cg.LocationScale("pressure ~ week", subject="patient").fit(data)
print(lines, lines.subjects([0, 1]), sep="\n\n")

# An exponential decline instead, at a rate that all patients share.
decays = cg.LocationScale(
    "pressure ~ 1",
    subject="patient",
    parameters={"rate": dist.LogNormal(-1, 1)},
    terms=lambda params, rows: {"excess": jnp.exp(-params["rate"] * rows["week"])},
).fit(data)
print("", decays, sep="\n")
for name, fit in {"lines": lines, "decays": decays}.items():
    print(f"\nLeave one patient out, {name}:", fit.loo(), sep="\n")

# The next reading of a known patient, and of one who is yet to be seen.
print(decays.predict(pd.DataFrame({"patient": [0, 99], "week": 12}), kind="observation"))

cg.plots.hyperparameters(decays)
cg.plots.subjects(decays)
cg.plots.subject_curves(decays, data, "week")
plt.show()
