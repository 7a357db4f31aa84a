"""How many cases a property test tries."""

import pytest
from hypothesis import settings


def seeds(count, quick):
    """make test runs the first few, and make test-slow runs the others."""
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= quick)) for seed in range(count)]


def examples(count):
    """That many for Hypothesis, or as large a part of them as the quick profile tries."""
    return count * settings().max_examples // settings.get_profile("seeded").max_examples
