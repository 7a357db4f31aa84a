"""A view of the page, as its address states it."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import msgspec

T = TypeVar("T")

ROWS_A_PAGE = 20
_MOST_PENDING = 100
_MOST_WORDS = 8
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
    # Words in lower case, each of which must be part of some name or model.
    text: str = ""
    node_order: str = ""
    pod_order: str = ""
    # Keeps the list of GPUs to those that call for attention in that way.
    show: str = ""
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

        keys = "namespace", "model", "q", "sort", "pendingSort", "show"
        namespace, model, text, node_order, pod_order, show = (parameters.get(k, "") for k in keys)
        return cls(
            namespace,
            model,
            " ".join(text.lower().split()[:_MOST_WORDS]),
            node_order,
            pod_order,
            show,
            number("page"),
            tuple(number(f"{name}Page") for name in LISTS),
            min(number("pendingSize", _MOST_PENDING), _MOST_PENDING),
            "hurried" in parameters,
        )

    def page_of(self, name: str) -> int:
        return self.list_pages[LISTS.index(name)]

    def finds(self, *texts: str) -> bool:
        return not self.words_missing_from("\n".join(texts).lower())

    def words_missing_from(self, text: str) -> list[str]:
        return [word for word in self.text.split() if word not in text]

    def inexactness(self, *texts: str) -> int:
        """Counts the words that are no whole name there, so that the best match sorts first."""
        names = "/".join(["", *texts, ""]).replace("\n", "/").lower()
        return sum(f"/{word}/" not in names for word in self.text.split())

    def shows(self, namespace: str, name: str, *beside: str) -> bool:
        """`beside` has other names by which it can be found, such as its node's."""
        return self.namespace in ("", namespace) and self.finds(f"{namespace}/{name}", *beside)


@functools.lru_cache(1 << 14)
def natural(name: str) -> str:
    """Returns a key that sorts n-2 before n-10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(12), name) + " " + name
