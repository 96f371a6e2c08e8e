"""A loaded model's files, as they were when it was loaded."""

import ctypes
import gc
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

lazy import psutil

from ggsteer_convert.files import OPEN_FILES

from ...core.errors import Error
from ...store.cache import stamp

UNMAPPING = threading.RLock()
_WORTH_RELEASING = 2**27  # bytes


class ModelFiles:
    """Some tensors are read long after the load, by when a download or a conversion may have replaced the file."""

    def __init__(self, shards: Sequence[Path]) -> None:
        self._shards = [shard.absolute() for shard in shards]
        self._versions: dict[int, tuple[int, ...]] = {}  # by the descriptor that keeps each file
        self.stamp = ""
        self.close = weakref.finalize(self, _close, self._versions)
        with suppress(OSError):  # an app's own model may have outlived its file, and runs without it
            for shard in self._shards:
                descriptor = os.open(shard, os.O_RDONLY)
                self._versions[descriptor] = _version(descriptor)
            self.stamp = stamp(self._shards)

    def paths(self) -> list[Path]:
        """Where each part can be read now."""
        versions = list(self._versions.values())
        for places in (self._shards, [OPEN_FILES / str(descriptor) for descriptor in self._versions]):
            with suppress(OSError):
                if len(versions) == len(self._shards) and list(map(_version, places)) == versions:
                    return places
        raise Error(f"{self._shards[0]} has changed since the model was loaded. Load it again.")


def release_pages(files: Sequence[Path]) -> None:
    """llama.cpp keeps a whole file resident, though it reads repacked copies of most of it, and Linux counts a page
    again for each mapping. This frees no memory, but lets the count be true. Pages in use come back by themselves."""
    if sys.platform != "linux" or sum(file.stat().st_size for file in files) < _WORTH_RELEASING:
        return
    names = {str(file.resolve()) for file in files}
    gc.collect()  # no model may be freed, and its addresses used again, between the look and the call
    with UNMAPPING:
        for region in psutil.Process().memory_maps(grouped=False):
            if region.path in names and region.perms == "r--s":
                start, stop = (int(address, 16) for address in region.addr.split("-"))
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)


def _version(file: Path | int) -> tuple[int, ...]:
    status = os.stat(file)  # noqa: PTH116  (it may be a descriptor)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _close(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
