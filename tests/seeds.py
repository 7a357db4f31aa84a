"""How many cases a property test tries."""

import pytest
from hypothesis import settings


def seeds(count, quick, after=()):
    """make test runs the first few, and make test-slow runs the others. after: other arguments."""
    quick = max(examples(quick), 1)
    return [pytest.param(*after, n, marks=[pytest.mark.slow] * (n >= quick)) for n in range(count)]


def examples(count):
    """That many for Hypothesis, or as large a part of them as the quick profile tries."""
    return count * settings().max_examples // settings.get_profile("seeded").max_examples
