"""The cluster's objects and their history. A stored object is never changed in place."""

import collections
import functools
import time
import uuid

import msgspec

from gpuslice.kube.client import ApiError

_NO_MORE = {}


class Change:
    """Either side is None if the object did not exist."""

    def __init__(self, version, at, old, new):
        self.version, self.at, self.old, self.new = version, at, old, new

    @functools.cached_property
    def encoded(self):
        last = self.new or merged(self.old, {"metadata": {"resourceVersion": str(self.version)}})
        return msgspec.json.encode(last)


class Store:
    """A kind is the plural in an API path, and a key is a namespace and a name."""

    def __init__(self, loop):
        self._loop = loop
        self.version = 0
        self.objects = collections.defaultdict(dict)
        self.changes = collections.defaultdict(list)
        # By kind, what is called with the old and the new object after each write.
        self.observers = collections.defaultdict(list)

    def all(self, kind):
        return list(self.objects[kind].values())

    def get(self, kind, key):
        if key not in self.objects[kind]:
            raise ApiError(404, f"{kind} {key[1]} not found")
        return self.objects[kind][key]

    def current(self, pod):
        """Returns the latest version of that very pod, or None."""
        found = self.objects["pods"].get(key_of(pod))
        return found if found and uid_of(found) == uid_of(pod) else None

    def create(self, kind, content):
        if key_of(content) in self.objects[kind]:
            raise ApiError(409, f"{kind} {name_of(content)} already exists")
        about = {"uid": str(uuid.uuid4()), "creationTimestamp": timestamp(self._loop.unix_time())}
        return self._write(kind, None, merged(content, {"metadata": about}))

    def patch(self, kind, key, patch):
        old = self.get(kind, key)
        new = merged(old, patch)
        return old if new == old else self._write(kind, old, new)

    def remove(self, kind, key):
        self._write(kind, self.get(kind, key), None)

    def _write(self, kind, old, new):
        self.version += 1
        if new:
            new["metadata"] = new["metadata"] | {"resourceVersion": str(self.version)}
            self.objects[kind][key_of(new)] = new
        else:
            del self.objects[kind][key_of(old)]
        self.changes[kind].append(Change(self.version, self._loop.now, old, new))
        for observe in tuple(self.observers[kind]):
            observe(old, new)
        return new


def merged(content, patch):
    """Applies a JSON merge patch to a copy, which shares what the patch leaves alone."""
    result = dict(content)
    for field, value in patch.items():
        if value is None:
            result.pop(field, None)
        elif isinstance(value, dict):
            result[field] = merged(result.get(field, _NO_MORE), value)
        else:
            result[field] = value
    return result


def timestamp(unix_time):
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(unix_time))


def key_of(content):
    return content["metadata"].get("namespace", ""), content["metadata"]["name"]


def name_of(content):
    return content["metadata"]["name"]


def uid_of(content):
    return content["metadata"]["uid"]


def annotations_of(content):
    return content["metadata"].get("annotations", _NO_MORE)


def labels_of(content):
    return content["metadata"].get("labels", _NO_MORE)


def is_leaving(pod):
    return "deletionTimestamp" in pod["metadata"]


def has_ended(pod):
    return not pod or pod["status"]["phase"] in ("Succeeded", "Failed")


def node_of(pod):
    """Returns the node on which the pod takes room, or nothing."""
    return "" if has_ended(pod) else pod["spec"].get("nodeName", "")


def is_waiting(pod):
    return not has_ended(pod) and not pod["spec"].get("nodeName")


def gang_of(pod):
    name = annotations_of(pod).get("gpuslice.io/gang")
    return name and (pod["metadata"]["namespace"], name)


def is_spare(pod):
    return "gpuslice.io/spare" in annotations_of(pod)
