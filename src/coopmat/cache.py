"""Caches, in memory and on disk. Both are disposable: a miss or a failure only costs time."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Generic, TypeVar

T = TypeVar("T")

SUFFIX = ".entry"
_DIGEST_BYTES = hashlib.sha256().digest_size


class Recent(Generic[T]):
    """The most recently used results, by a key that the caller computes."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._items: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = threading.Lock()

    def find(self, key: Hashable) -> T | None:
        with self._lock:
            item = self._items.get(key)
            if item is not None:
                self._items.move_to_end(key)
            return item

    def get(self, key: Hashable, produce: Callable[[], T]) -> T:
        if (found := self.find(key)) is not None:
            return found
        item = produce()  # unlocked, since it may compile; two threads at worst both do
        with self._lock:
            item = self._items.setdefault(key, item)
            if len(self._items) > self._capacity:
                self._items.popitem(last=False)
        return item


def directory() -> Path:
    if chosen := os.environ.get("COOPMAT_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("coopmat")


def _path(key: tuple[str, ...]) -> Path:
    return directory() / (hashlib.sha256(repr(key).encode()).hexdigest() + SUFFIX)


def _seal(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def read(*key: str) -> bytes | None:
    path = _path(key)
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    payload = stored[_DIGEST_BYTES:]
    return payload if stored[:_DIGEST_BYTES] == _seal(path, payload) else None


def write(payload: bytes, *key: str) -> None:
    path = _path(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(_seal(path, payload) + payload)
            draft.replace(path)


def remembered(produce: Callable[[], bytes], *key: str) -> bytes:
    """What `produce` gives, from disk if it has been stored under `key`, which must name all it depends on."""
    payload = read(*key)
    if payload is None:
        write(payload := produce(), *key)
    return payload
