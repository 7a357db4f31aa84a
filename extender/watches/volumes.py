"""The watches on volumes. Placement does not wait for them, since the scheduler checks volumes."""

from collections.abc import Coroutine
from typing import Any, NoReturn

from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.watch import list_and_watch
from gpuslice.objects.volumes import PersistentVolume, PersistentVolumeClaim, StorageClass, Volumes


def volume_watches(api: Api, volumes: Volumes) -> list[Coroutine[Any, Any, NoReturn]]:
    return [
        list_and_watch(api, paths.VOLUME_CLAIMS, PersistentVolumeClaim, volumes.claims),
        list_and_watch(api, paths.VOLUMES, PersistentVolume, volumes.volumes),
        list_and_watch(api, paths.STORAGE_CLASSES, StorageClass, volumes.classes),
    ]
