import numpy as np
import pytest

from stagestorm.report.html.bins import BucketedLatencies, ExactLatencies


@pytest.mark.parametrize("latencies", [ExactLatencies(3, 300), BucketedLatencies(3)])
def test_a_chart_counts_failures_as_a_bound_does(latencies):
    failed = np.arange(100) < 10
    latencies.add(np.full(100, 0), np.where(failed, 900.0, 20.0), failed)
    latencies.add(np.full(100, 1), np.where(failed, 900.0, 1.0), ~failed)
    latencies.add(np.full(100, 2), np.where(failed, 900.0, 5.0), np.full(100, True))
    p50, p95, _ = latencies.percentiles()
    assert (p50, p95) == (pytest.approx([20, 900, 5], 0.02), pytest.approx([900] * 3, 0.02))
