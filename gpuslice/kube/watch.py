"""List, then watch, for as long as the process lives. No object can end that."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, Generic, NoReturn, Protocol, TypeVar

import msgspec

from gpuslice.kube.client import Api, ApiError, Query
from gpuslice.kube.fallbacks import fallback_of, identity_of
from gpuslice.kube.faults import Faults
from gpuslice.objects.decoding import decode
from gpuslice.objects.pod import Fields, Metadata, Object

log = logging.getLogger(__name__)

T = TypeVar("T", bound=Object)
Item = TypeVar("Item")
P = TypeVar("P", bound="Page[Any] | _Fetched[Any]")
T_contra = TypeVar("T_contra", bound=Object, contravariant=True)

PAGE_SIZE = 2500
# Several times quicker, but it comes in one piece and may lag. So only for showing things.
FROM_CACHE = {"resourceVersion": "0"}
# The server ends each watch after this long, so a longer silence is a dead connection.
WATCH_SECONDS = 20
_GONE = 410


class EventHandler(Protocol[T_contra]):
    """An object that cannot be decoded, or for which changed() raises, is reported. changed() then
    gets its fallback, if its kind has one. So listed() may name an object that never came.
    """

    def changed(self, item: T_contra, /) -> None: ...

    def deleted(self, item: T_contra, /) -> None: ...

    def listed(self, uids: set[str], /) -> None:
        """A full list has gone through changed(). Whatever it lacks was deleted unseen."""


class _ListMetadata(Fields):
    resource_version: str
    next_page: str = msgspec.field(name="continue", default="")


class Page(Fields, Generic[Item], kw_only=True):
    api_version: str = "v1"
    kind: str = ""
    metadata: _ListMetadata
    items: list[Item]


class _Fetched(Generic[T]):
    """A page. It is taken apart only if one of its objects fails, which costs a second pass."""

    def __init__(self, content: bytes, kind: type[T]) -> None:
        self._content = content
        page_of: Any = Page
        self.page: Page[T] | Page[msgspec.Raw]
        try:
            self.page = decode(content, page_of[kind])
        except msgspec.ValidationError:
            self.page = self._apart
        self.metadata = self.page.metadata

    @functools.cached_property
    def _apart(self) -> Page[msgspec.Raw]:
        return decode(self._content, Page[msgspec.Raw])

    def raw(self, index: int) -> msgspec.Raw:
        return self._apart.items[index]


class _Event(msgspec.Struct, Generic[Item], gc=False):
    type: str
    object: Item


_RawEvent = _Event[msgspec.Raw]


class _Error(msgspec.Struct):
    code: int = 0
    message: str = ""


async def pages(
    api: Api, path: str, kind: type[T], query: Query | None = None
) -> AsyncIterator[Page[T]]:
    page_of: Any = Page
    async for page in _pages(lambda asked: api.get(path, page_of[kind], asked), query):
        yield page


async def _pages(get: Callable[[Query], Awaitable[P]], query: Query | None) -> AsyncIterator[P]:
    """The server works on the next page while the caller works on this one."""

    def fetch(**paging: str) -> asyncio.Future[P]:
        asked = {**(query or {}), "limit": str(PAGE_SIZE), **paging}
        if paging:
            asked.pop("resourceVersion", None)
        return asyncio.ensure_future(get(asked))

    coming = fetch()
    try:
        while (page := await coming).metadata.next_page:
            coming = fetch(**{"continue": page.metadata.next_page})
            # For that request to go out.
            await asyncio.sleep(0.002)
            yield page
        yield page
    finally:
        coming.cancel()


async def list_all(api: Api, path: str, kind: type[T], query: Query | None = None) -> list[T]:
    return [item async for page in pages(api, path, kind, query) for item in page.items]


async def list_and_watch(
    api: Api,
    path: str,
    kind: type[T],
    handler: EventHandler[T],
    fields: str = "",
    before_list: Callable[[], None] = lambda: None,
    *,
    seconds: int = WATCH_SECONDS,
) -> NoReturn:
    query = {"fieldSelector": fields}
    delivery = _Delivery(kind, handler)
    version = ""
    failures = 0

    async def get(asked: Query) -> _Fetched[T]:
        return _Fetched(await api.call("GET", path, query=asked), kind)

    while True:
        asked_pause = 0
        try:
            if not version:
                before_list()
                version = await delivery.of_list(_pages(get, query))
            async with contextlib.aclosing(_watch(api, path, query, version, seconds)) as events:
                async for event in events:
                    version = delivery.of_event(event)
                    failures = 0
            failures = 0
            continue
        except ApiError as error:
            # A broken connection resumes where it was. Anything else may have lost events.
            if error.status not in (0, 429, 502, 503):
                version = ""
            asked_pause = error.retry_after or 0
            level = logging.INFO if error.status == _GONE else logging.WARNING
            log.log(level, "watching %s: %s", path, error)
        except Exception:
            # Also for a deletion that failed, which listed() makes up for.
            version = ""
            log.exception("watching %s", path)
        await asyncio.sleep(min(max(0.1 * 2**failures, asked_pause), 5))
        failures = min(failures + 1, 10)


def _watch(
    api: Api, path: str, query: Query, version: str, seconds: int
) -> AsyncGenerator[bytes, None]:
    watching = {
        "watch": "true",
        "resourceVersion": version,
        "allowWatchBookmarks": "true",
        "timeoutSeconds": str(seconds),
    }
    return api.lines(path, {**query, **watching}, silence=seconds + 5)


class _Delivery(Generic[T]):
    """Hands objects to a handler, and keeps each one's failure to itself."""

    def __init__(self, kind: type[T], handler: EventHandler[T]) -> None:
        event_of: Any = _Event
        self._kind = kind
        self._handler = handler
        self._events: msgspec.json.Decoder[_Event[T]] = msgspec.json.Decoder(event_of[kind])
        self._faults = Faults()
        self._faults.take_reports()

    async def of_list(self, fetches: AsyncIterator[_Fetched[T]]) -> str:
        """Returns the version to watch from."""
        uids = set()
        async for fetched in fetches:
            page = fetched.page
            self._faults.kind = page.kind.removesuffix("List")
            self._faults.api_version = page.api_version
            items: Sequence[T | msgspec.Raw] = page.items
            for index, item in enumerate(items):
                uids.add(self._change(item, functools.partial(fetched.raw, index)).uid)
        self._faults.keep_only(uids)
        self._handler.listed(uids)
        return fetched.metadata.resource_version

    def of_event(self, line: bytes) -> str:
        """Returns the version to resume from."""

        def raw() -> msgspec.Raw:
            return decode(line, _RawEvent).object

        event: _Event[T] | _RawEvent
        try:
            event = self._events.decode(line)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            event = decode(line, _RawEvent)
        if event.type == "ERROR":
            error = decode(raw(), _Error)
            raise ApiError(error.code or _GONE, error.message)
        if event.type == "BOOKMARK":
            return identity_of(raw()).resource_version
        if event.type == "DELETED":
            return self._delete(event.object).resource_version
        return self._change(event.object, raw).resource_version

    def _change(self, item: T | msgspec.Raw, raw: Callable[[], msgspec.Raw]) -> Metadata:
        try:
            if isinstance(item, msgspec.Raw):
                item = decode(item, self._kind)
            self._handler.changed(item)
        except Exception as error:
            return self._fall_back(raw(), error)
        return item.metadata

    def _delete(self, item: T | msgspec.Raw) -> Metadata:
        if isinstance(item, msgspec.Raw):
            about = identity_of(item)
            try:
                item = decode(item, self._kind)
            except msgspec.DecodeError:
                item = self._kind(metadata=about)
        self._faults.forget(item.metadata.uid)
        self._handler.deleted(item)
        return item.metadata

    def _fall_back(self, content: msgspec.Raw, error: Exception) -> Metadata:
        about = identity_of(content)
        cause = f"gpuslice cannot handle this object: {type(error).__name__}: {error}"
        try:
            if (fallback := fallback_of(content, self._kind)) is not None:
                self._handler.changed(fallback)
        except Exception as second:
            error = second
        self._faults.report(about, cause, error)
        return about
