"""A short version of stress.py: the first cases of its first families."""

import pytest
from stress_cases import dense
from stress_cases.families import FAMILY, OPERATIONS, ORDER, Family, run

FAMILIES = [at for at, it in enumerate(ORDER) if at < len(OPERATIONS) or it.__module__ == dense.__name__]


@pytest.mark.parametrize("family", FAMILIES)
def test_random_cases_match_scipy_and_numpy(dense_device, family):
    with Family.numbered(family).setting(dense_device):
        for number in range(4):
            run(family * FAMILY + number, dense_device)
