"""Classification quality, against its definitions and against known labels."""

import numpy as np
import pytest
from scipy import stats

import clustglmm_jax as cg
from tests.support import overlap
from tests.support.published_models import PUBLISHED_MODELS
from tests.support.recovery import count_misclassified
from tests.support.reference import load_dataset


def test_measures_match_definitions_and_exclude_unobserved_subjects():
    fit = overlap.get_fit()
    table, probabilities = fit.quality(), fit.probabilities.drop(overlap.UNOBSERVED_IDS).to_numpy()
    assert table.index.tolist() == [1, 2]
    assert table["size"].sum() == 998
    for cluster, row in table.iterrows():
        members, weight = (
            probabilities[probabilities.argmax(1) == cluster - 1],
            fit.posterior["weights"][..., cluster - 1],
        )
        mean, weight = members[:, cluster - 1].mean(), float(weight.mean())
        assert row.to_dict() == pytest.approx(
            {
                "size": len(members),
                "share": len(members) / 998,
                "weight": weight,
                "mean_probability": mean,
                "odds_correct": (mean / (1 - mean)) / (weight / (1 - weight)),
                "entropy": 1 - stats.entropy(probabilities, base=2, axis=1).mean(),
                "probability_1": members[:, 0].mean(),
                "probability_2": members[:, 1].mean(),
            }
        )


def test_table_predicts_misclassification_count(survey, survey_fit):
    table = survey_fit.quality()
    expected = (table["size"] * (1 - table["mean_probability"])).sum()
    error_count = count_misclassified(survey_fit, survey.groupby("person")["group"].first())
    assert abs(error_count - expected) < 3 * np.sqrt(expected)


def test_relabeling_permutes_table(survey_fit):
    columns = ["size", "weight", "odds_correct", "entropy"]
    before, after = survey_fit.quality(), survey_fit.relabel([3, 1, 2]).quality()
    np.testing.assert_allclose(after[columns], before.loc[[3, 1, 2], columns])
    np.testing.assert_allclose(after["probability_1"], before.loc[[3, 1, 2], "probability_3"])


@pytest.mark.slow
def test_paquid_assignments_match_lcmm():
    model, file = PUBLISHED_MODELS["paquid"]
    model = cg.Model(model.outcomes, subject="ID", clusters=2, varying=())
    fit = model.fit(load_dataset(file), progress=False)
    lcmm_classes = load_dataset("lcmm_paquid_probabilities", "reference").set_index("ID")["class"]
    assert fit.converged
    assert (fit.assignments["cluster"] == lcmm_classes).mean() >= 0.95
