import numpy as np
import pytest
from scipy import stats

from evofit.utils.formatting import format_list
from evofit.utils.statistics import run_paired_test


def test_format_list_truncates_and_joins():
    assert format_list("abcd", 2) == "'a', 'b' and 2 more"
    assert format_list("ab", 2) == "'a', 'b'"
    joined = [format_list("abc"[:n], quote=False, last=" or ") for n in range(4)]
    assert joined == ["", "a", "a or b", "a, b or c"]


def test_paired_test_approaches_the_t_test_on_large_samples():
    differences = np.random.default_rng(0).normal(0.03, 1, 10_000)
    result = run_paired_test(differences)
    assert result.standard_error == pytest.approx(stats.sem(differences), rel=1e-3)
    assert result.z_score == pytest.approx(stats.ttest_1samp(differences, 0).statistic, rel=1e-2)
    assert run_paired_test(np.zeros(5)) == (0, 0, 0)
