"""Reports the watched objects that cannot be used as they are: a log line, a count and an Event."""

import logging
from contextvars import ContextVar

from prometheus_client import CollectorRegistry, Counter

from gpuslice.kube.events import Events
from gpuslice.objects.pod import Metadata

log = logging.getLogger(__name__)

REASON = "GPUObjectFault"
_MAX_CAUSES = 8
_MAX_CAUSE_LENGTH = 600

# A context variable reaches every watch that a service starts, with no caller passing it on.
_outlets = ContextVar[tuple[Events, Counter] | None]("outlets", default=None)
_of_watch = ContextVar["Faults | None"]("of_watch", default=None)


def report_faults_to(events: Events, registry: CollectorRegistry) -> None:
    """Applies to the watches of this task, and of those that it starts later. Others only log."""
    counter = Counter(
        "gpuslice_object_faults",
        "Watched objects that could not be used as they are",
        ["kind"],
        registry=registry,
    )
    _outlets.set((events, counter))


def report_fault(about: Metadata, cause: str) -> None:
    """A watch's handler calls this about an object that it has used only in part."""
    (_of_watch.get() or Faults()).report(about, cause)


class Faults:
    """Those of one watch. Each cause is reported once for an object, and only its first few."""

    def __init__(self) -> None:
        self.kind, self.api_version = "", "v1"
        self._causes: dict[str, set[str]] = {}

    def take_reports(self) -> None:
        """Makes report_fault, in this task, come here."""
        _of_watch.set(self)

    def report(self, about: Metadata, cause: str, error: Exception | None = None) -> None:
        cause = cause[:_MAX_CAUSE_LENGTH].encode(errors="replace").decode()
        known = self._causes.setdefault(about.uid, set())
        if cause in known or len(known) == _MAX_CAUSES:
            return
        known.add(cause)
        name = f"{about.namespace}/{about.name}".removeprefix("/")
        log.error("%s %s: %s", self.kind, name, cause, exc_info=error)
        if outlets := _outlets.get():
            events, counter = outlets
            counter.labels(self.kind).inc()
            events.record_once(self.api_version, self.kind, about, REASON, cause)

    def forget(self, uid: str) -> None:
        self._causes.pop(uid, None)

    def keep_only(self, uids: set[str]) -> None:
        self._causes = {uid: known for uid, known in self._causes.items() if uid in uids}
