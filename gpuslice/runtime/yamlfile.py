"""Reads the YAML files that people write."""

import logging
import sys
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import yaml

from gpuslice.runtime.errors import Failure

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_BYTES = 4 << 20
_KEPT_TAGS = ("tag:yaml.org,2002:merge", "tag:yaml.org,2002:null")


class _ManifestLoader(yaml.SafeLoader):
    """As Kubernetes reads YAML: a date is text, and a key with no value is absent."""

    yaml_implicit_resolvers = {
        first: [resolver for resolver in resolvers if not resolver[0].endswith(":timestamp")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> str:
        # JSON escapes some characters as two halves, which PyYAML leaves apart.
        halves = super().construct_scalar(node).encode("utf-16", "surrogatepass")
        return halves.decode("utf-16", "replace")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        None, None, f"{key.value} is repeated", key.start_mark
                    )
                seen.add(key.value)
        mapping = super().construct_mapping(node, deep)
        return {key: value for key, value in mapping.items() if value is not None}


class _TextLoader(_ManifestLoader):
    """Leaves every value as text, so that the label `gpu: on` does not become True."""

    yaml_implicit_resolvers = {
        first: [resolver for resolver in resolvers if resolver[0] in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def read_yaml(path: Path, kind: type[T]) -> T:
    documents = read_documents(path, _TextLoader)
    if len(documents) > 1:
        raise Failure(f"{path} holds {len(documents)} YAML documents; it must hold one")
    try:
        return msgspec.convert(documents[0] if documents else {}, kind, strict=False)
    except (msgspec.ValidationError, RecursionError) as error:
        raise Failure(f"{path}: {error}") from None


def read_documents(path: Path, loader: type[yaml.SafeLoader] = _ManifestLoader) -> list[Any]:
    """- is standard input."""
    try:
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise Failure(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB")
        return [each for each in yaml.load_all(content, loader) if each is not None]
    except OSError as error:
        raise Failure(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise Failure(f"{path}{line}: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        raise Failure(
            f"{path}: {error.reason} at byte {error.position}; save it as UTF-8"
        ) from None
    except (ValueError, RecursionError) as error:
        raise Failure(f"{path}: {error}") from None


class FollowedFile(Generic[T]):
    """A bad file stops a service that is starting. One that runs keeps what it has."""

    def __init__(self, path: Path | None, read: Callable[[Path], T], without: T) -> None:
        self._path = path
        self._read = read
        self._stamp = self._modified()
        self.content = read(path) if path else without

    @classmethod
    def of(cls, path: Path | None, build: Callable[[dict[str, Any]], T]) -> "FollowedFile[T]":
        """Follows a YAML file whose content is built by something that may raise ValueError."""

        def read(file: Path) -> T:
            try:
                return build(read_yaml(file, dict[str, Any]))
            except ValueError as error:
                raise Failure(f"{file}: {error}") from None

        return cls(path, read, build({}))

    def refresh(self) -> bool:
        """Tells whether the file has changed."""
        if not self._path or (stamp := self._modified()) == self._stamp:
            return False
        self._stamp = stamp
        try:
            self.content = self._read(self._path)
        except Failure as error:
            log.error("keeping the earlier settings: %s", error)
        return True

    def _modified(self) -> int | None:
        try:
            return self._path.stat().st_mtime_ns if self._path else None
        except OSError:
            return None
