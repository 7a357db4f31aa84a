"""To which department each namespace belonged in each period, and how much it borrowed."""

import asyncio
from collections import defaultdict
from typing import NamedTuple

from gpuslice_cli.report.queries import BORROWED, HELD, WEIGHT, ByPeriod, Queries
from gpuslice_cli.report.shares import key_of

# By period, then by namespace and model, and then by department.
_Sums = dict[int, dict[tuple[str, str], dict[str, float]]]


class Teams(NamedTuple):
    listed: _Sums
    held: _Sums
    borrowed: _Sums

    def parts_of(self, namespace: str, model: str, period: int) -> list[tuple[str, float, float]]:
        """Returns each department, with the part of the hours that was had and borrowed under it.

        The department is empty if nothing is known of any team in that period.
        """
        if period not in self.listed:
            return [("", 1, 0)]
        # A short pod can fall between two scrapes of the extender.
        held = (
            self.held[period].get((namespace, model))
            or self.listed[period].get((namespace, ""))
            or {namespace: 1}
        )
        total, borrowed = sum(held.values()), self.borrowed[period].get((namespace, model), {})
        return [(name, own / total, borrowed.get(name, 0) / total) for name, own in held.items()]


async def read_teams(queries: Queries) -> Teams:
    found = await asyncio.gather(
        queries.by_period("teams", f"count_over_time({WEIGHT}[RANGE])"),
        queries.by_period("held", f"sum_over_time({HELD}[RANGE])"),
        queries.by_period("borrowed", f"sum_over_time({BORROWED}[RANGE]) > 0"),
    )
    return Teams(*map(_added_up, found))


def _added_up(found: ByPeriod) -> _Sums:
    """Each leader of the extender has series of its own."""
    sums: _Sums = defaultdict(lambda: defaultdict(lambda: defaultdict(float)))
    for labels, values in found.items():
        named = dict(labels)
        key = key_of(named).namespace, named.get("model", "")
        for period, value in values.items():
            if value > 0:
                sums[period][key][named.get("department", "")] += value
    return sums
