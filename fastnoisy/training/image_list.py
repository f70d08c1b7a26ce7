"""Writing a new run's list of images beside its first steps. At 136 bytes an image, a large list takes minutes."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from fastnoisy.storage.files import atomic
from fastnoisy.storage.urls import Place
from fastnoisy.training.seen import Divided


class ImageListWriter:
    """A checkpoint waits for it, so a run that can be resumed or scored always has its whole list."""

    def __init__(self, path: Place) -> None:
        self._path = path
        self._pending: Future | None = None

    @contextmanager
    def writing(self, images: Divided, check_hold: Callable[[], None]) -> Iterator[None]:
        """Write during the block. A run that ends before its first checkpoint needs no list, so that stops the work."""
        stop = threading.Event()

        def write() -> None:
            with atomic(self._path) as temporary:
                images.write(temporary, stop)
                check_hold()

        with ThreadPoolExecutor(1, "image-list") as thread:
            self._pending = thread.submit(write)
            try:
                yield
            finally:
                stop.set()
                self._pending = None

    def wait(self) -> None:
        """Return once the list is on disk, or raise its error."""
        if self._pending is not None:
            self._pending.result()
