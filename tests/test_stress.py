"""A short version of stress.py: the first cases of its first families."""

import pytest
import stress
from stress_cases import everyday

FAMILIES = [
    turn * len(stress.OPERATIONS) + at
    for at, operation in enumerate(stress.OPERATIONS)
    for turn in range(1 if operation.__module__ == everyday.__name__ else 6)
]


@pytest.mark.parametrize("family", FAMILIES)
def test_random_cases_match_scipy_and_numpy(dense_device, family):
    for number in range(4):
        stress.run(family * stress.FAMILY + number, dense_device)
