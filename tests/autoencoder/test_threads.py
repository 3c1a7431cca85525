import numpy as np
import pytest

from evofit.autoencoder.trainers.loop import ThreadCountTuner


def simulate_mean_seconds(tuner, busy_cores, cores=8, generations=5000):
    """A generation is 4 ms of work, and may wait a time slice for a thread with no free core."""
    rng, total = np.random.default_rng(0), 0.0
    for _ in range(generations):
        stalled = tuner.thread_count > cores - busy_cores and rng.random() < 0.5
        tuner.record_duration(seconds := 0.004 / tuner.thread_count + 0.01 * stalled)
        total += seconds
    return total / generations


@pytest.mark.parametrize(("busy_cores", "best_count"), [(1, 7), (3, 4), (7, 1)])
def test_thread_count_tuner_adapts_to_the_load(busy_cores, best_count):
    tuner = ThreadCountTuner(8)
    assert simulate_mean_seconds(tuner, 0) < 1.05 * 0.004 / 8
    assert simulate_mean_seconds(tuner, busy_cores) < 1.2 * 0.004 / best_count
    assert simulate_mean_seconds(tuner, 0) < 1.3 * 0.004 / 8
