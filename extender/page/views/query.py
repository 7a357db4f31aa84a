"""A view of the page, as its address states it."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import msgspec

T = TypeVar("T")

ROWS_A_PAGE = 20
_MOST_PENDING = 100
LISTS = ("pending", "teams", "gangs", "reservations", "resizes", "requestedNodes")


class Listing(msgspec.Struct, Generic[T]):
    """One page of a list."""

    items: list[T]
    count: int
    page: int
    pages: int

    @classmethod
    def of(cls, rows: Sequence[T], page: int, size: int = ROWS_A_PAGE) -> "Listing[T]":
        pages = max(-(-len(rows) // size), 1)
        page = min(page, pages)
        return cls(list(rows[(page - 1) * size : page * size]), len(rows), page, pages)


class Query(NamedTuple):
    namespace: str = ""
    model: str = ""
    # Part of any name or model, in lower case.
    text: str = ""
    node_order: str = ""
    pod_order: str = ""
    page: int = 1
    # In the order of LISTS.
    list_pages: tuple[int, ...] = (1,) * len(LISTS)
    pending_a_page: int = _MOST_PENDING
    # Whether an answer without the use will do, until the agents have answered.
    is_hurried: bool = False
    # Whether the viewer may see only that namespace. The address cannot state this.
    hides_others: bool = False

    @classmethod
    def of(cls, parameters: Mapping[str, str]) -> "Query":
        def number(key: str, default: int = 1) -> int:
            text = parameters.get(key, "")
            return max(int(text[:9]), 1) if text.isdecimal() else default

        namespace, model, text, node_order, pod_order = (
            parameters.get(key, "") for key in ("namespace", "model", "q", "sort", "pendingSort")
        )
        return cls(
            namespace,
            model,
            text.strip().lower(),
            node_order,
            pod_order,
            number("page"),
            tuple(number(f"{name}Page") for name in LISTS),
            min(number("pendingSize", _MOST_PENDING), _MOST_PENDING),
            "hurried" in parameters,
        )

    def page_of(self, name: str) -> int:
        return self.list_pages[LISTS.index(name)]

    def finds(self, *texts: str) -> bool:
        return not self.text or any(self.text in each.lower() for each in texts)

    def shows(self, namespace: str, name: str, *beside: str) -> bool:
        """beside: other names by which it can be found, such as its node's."""
        return self.namespace in ("", namespace) and self.finds(f"{namespace}/{name}", *beside)


@functools.lru_cache(1 << 14)
def natural(name: str) -> str:
    """A key that sorts n-2 before n-10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(12), name) + " " + name
