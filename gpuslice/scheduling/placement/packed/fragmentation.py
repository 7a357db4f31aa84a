"""What the rest of a partly allocated GPU is worth, where an untouched one is worth 1.

Memory and cores are each valued on their own, in percents, and the scarcer one decides.
"""

from collections.abc import Generator

import numpy as np

from gpuslice.scheduling.state.table import GRID, Floats

Steps = Generator[None, None, Floats]

# How many requests a fragment is offered before it counts as lost.
_OFFERS = 50
# The part of the worth that comes from prices; the rest is the expected fill.
_PRICED = 0.75
_PRICE_ROUNDS = 10
_ROUNDS_BETWEEN_PAUSES = 5
# How sharply the scarcer of memory and cores decides.
_SHARPNESS = 4

_PERCENTS = np.arange(GRID)
# A price counts once for each such pod on the GPU, so small sizes would swing with a long step.
_PRICE_STEPS = np.minimum(_PERCENTS / 40, 0.4)
# These keep the weights within what a float can hold.
_HIGHEST_PRICES = 300 / (100 // np.maximum(_PERCENTS, 1))


def expected_fill(requests: Floats) -> Floats:
    """Returns each fragment's likely use, if it may turn down offers that suit it badly."""
    sizes = np.flatnonzero(requests)
    rest = _PERCENTS - sizes[:, None]
    chances = requests[sizes] / requests.sum()
    # An offer that does not fit gains less than nothing, and so is turned down.
    gains = np.where(rest >= 0, sizes[:, None], -np.inf)
    rest, fill = rest.clip(0), np.zeros(GRID)
    for _ in range(_OFFERS):
        fill += chances @ np.maximum(gains + fill.take(rest) - fill, 0)
    return fill


class FragmentValues:
    """A price for each size of request, at which today's fragments and as few fresh GPUs as can be
    hold the requests to come. These are the duals of a smoothed cutting-stock problem.

    A way to fill a GPU weighs exp(the sum of its prices), and a fragment is worth the logarithm of
    the weight of all its ways. Each refresh starts from the prices of the one before.
    """

    def __init__(self) -> None:
        self._prices = _PERCENTS.astype(float)

    def worth(self, requests: Floats, fragments: Floats) -> Steps:
        """Both are counts, by percent."""
        if not (sizes := np.flatnonzero(requests)).size:
            return np.where(_PERCENTS == 100, 100.0, 0)
        is_asked, asked, steps = requests > 0, requests[sizes], _PRICE_STEPS[sizes]
        fresh, prices = requests.sum() * np.exp(-100), self._prices
        for number in range(1, _PRICE_ROUNDS + 1):
            weights = np.exp(prices) * is_asked
            exactly = _ways_to_fill(weights, max(int(sizes[0]), 1))
            at_most = exactly.cumsum()
            opened = fragments / at_most
            opened[100] = fresh
            # The weight of all ways that pass through each fragment, and so each size's use.
            passing = np.correlate(opened, exactly, "full")[100:]
            used = weights * np.correlate(passing, at_most, "full")[100:]
            prices[sizes] += steps * np.minimum(np.maximum(np.log(asked / used[sizes]), -3), 3)
            np.minimum(np.maximum(prices, -100), _HIGHEST_PRICES, out=prices)
            if number % _ROUNDS_BETWEEN_PAUSES == 0:
                yield
        priced = np.log(at_most)
        # Were a GPU's contents dearer than the GPU, a fresh one would be the cheapest place.
        priced *= 100 / max(priced[100], 100)
        worth: Floats = _PRICED * priced + (1 - _PRICED) * expected_fill(requests)
        worth[100] = 100
        return worth.clip(max=100)


def _ways_to_fill(weights: Floats, smallest: int) -> Floats:
    """The series 1 + w + w^2 + ..., as the product (1 + w)(1 + w^2)(1 + w^4)..."""
    power = weights * (_PERCENTS > 0)
    ways: Floats = power + (_PERCENTS == 0)
    while (smallest := 2 * smallest) < GRID:
        power = np.correlate(power, power[::-1], "full")[:GRID]
        ways += np.correlate(ways, power[::-1], "full")[:GRID]
    return ways


def combined(memory: Floats, cores: Floats, cores_per_memory: float, best_effort: float) -> Floats:
    """Returns a value by fragment. Cores go further the less of them requests take.

    best_effort: the part of the memory that is asked for with no cores, and so needs none.
    """
    by_memory = np.maximum(memory, 1e-6)[:, None]
    by_cores = np.maximum(cores / max(cores_per_memory, 1e-6), 1e-6)
    both = (by_memory**-_SHARPNESS + by_cores**-_SHARPNESS) ** (-1 / _SHARPNESS)
    worth: Floats = (1 - best_effort) * both / both[100, 100] + best_effort * by_memory / 100
    return worth.ravel()
