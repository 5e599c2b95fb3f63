"""Caches, in memory and on disk. Both are disposable: a miss or a failure only costs time."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, Generic, TypeVar

from coopmat.edits import is_edited

T = TypeVar("T")

SUFFIX, DRAFT_SUFFIX = ".entry", ".draft"
# A draft this old has lost its writer.
_ABANDONED_SECONDS = 600
_DIGEST_BYTES = hashlib.sha256().digest_size

_lock = threading.RLock()


def after_fork(reset: Callable[[], object]) -> None:
    """Has each forked child call this first."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def _replace_lock() -> None:
    """A thread that held it at the fork is not in the child to release it."""
    global _lock
    _lock = threading.RLock()


after_fork(_replace_lock)


class Recent(Generic[T]):
    """The most recently used results, by a key that the caller computes."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._items: OrderedDict[Hashable, T] = OrderedDict()

    def find(self, key: Hashable) -> T | None:
        with _lock:
            item = self._items.get(key)
            if item is not None:
                self._items.move_to_end(key)
            return item

    def get(self, key: Hashable, produce: Callable[[], T]) -> T:
        if (found := self.find(key)) is not None:
            return found
        item = produce()  # unlocked, since it may compile; two threads at worst both do
        with _lock:
            item = self._items.setdefault(key, item)
            _oldest = self._items.popitem(last=False) if len(self._items) > self._capacity else None
        return item  # the oldest is freed unlocked too, since that may wait for a device


class Bounded(OrderedDict[Any, T]):
    """The most recently added results, for where a look-up must cost no more than a dictionary's."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity

    def put(self, key: Any, item: T) -> None:
        with _lock:  # what leaves is held in a local, to be freed only after the lock is released
            _replaced, self[key] = self.get(key), item
            _oldest = self.popitem(last=False) if len(self) > self._capacity else None


_tokens: Recent[object] = Recent(4096)


def token_of(value: Hashable) -> object:
    """Stands for a value that is slow to hash. Only equal values share one, and they nearly always do."""
    return _tokens.get(value, object)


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
    draft = path.with_name(os.urandom(16).hex() + DRAFT_SUFFIX)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        _sweep(path.parent)
        try:
            draft.write_bytes(_seal(path, payload) + payload)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@functools.lru_cache(maxsize=1)
def _sweep(folder: Path) -> None:
    """Once in each process, deletes what killed ones left."""
    for draft in folder.glob(f"*{DRAFT_SUFFIX}"):
        with contextlib.suppress(OSError):
            if draft.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                draft.unlink()


def remembered(produce: Callable[[], bytes], *key: str) -> bytes:
    """What `produce` gives, from disk if it has been stored under `key`, which must name all it depends on."""
    payload = read(*key)
    if payload is None:
        write(payload := produce(), *key)
    return payload


@functools.cache
def _own_source() -> tuple[list[str], str | None]:
    """coopmat's files, and a digest of them unless that may not describe the code that is running."""
    root, digest = os.path.dirname(__file__), hashlib.sha256(sys.version.encode())
    files = sorted(
        os.path.join(folder, name) for folder, _, names in os.walk(root) for name in names if name.endswith(".py")
    )
    try:
        for file in files:
            with open(file, "rb", buffering=0) as source:
                digest.update(file.removeprefix(root).encode() + hashlib.sha256(source.read()).digest())
    except OSError:
        return [], None
    return files, digest.hexdigest() if files and not any(map(is_edited, files)) else None


def derived(produce: Callable[[], bytes], *key: str) -> bytes:
    """As `remembered`, for what also depends on coopmat's own source."""
    files, version = _own_source()
    if version is None:
        return produce()
    payload = read(version, *key)
    if payload is None:
        payload = produce()
        if not any(map(is_edited, files)):  # some are imported, or parsed, only now
            write(payload, version, *key)
    return payload
