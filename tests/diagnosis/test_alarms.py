import pytest

from benchmarks import alarms


@pytest.mark.usefixtures("mnist_folder")
def test_the_benchmark_plants_memorisation_in_a_real_fit_and_scores_it_from_what_it_stored(tmp_path):
    history, checks = alarms.stored(tmp_path, "Random labels", "relu", seed=7)
    assert checks["train"] > 0.9 > 0.1 > checks["val"]
    line = alarms.score("Random labels", history, checks)
    assert (line["confirmed"], line["caught"], line["false alarm"]) == (True, True, False)
    as_if_healthy = alarms.score("Classifier", history, checks)
    assert (as_if_healthy["confirmed"], as_if_healthy["false alarm"]) == (False, True)
