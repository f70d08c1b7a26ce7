"""The finished work of an unfinished `predict`, in a hidden folder beside its output."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import xxhash

from fastnoisy.distributed.world import World
from fastnoisy.storage.files import entries, label_of
from fastnoisy.storage.locks import LOCK, exclusive_for_ranks
from fastnoisy.storage.ownership import Output
from fastnoisy.storage.urls import Place


class Progress:
    """Parts are written once, and named by the model's key and their own checksum. Rank 0 alone touches them."""

    def __init__(self, folder: Place, key: str, world: World, check_hold: Callable[[], None]) -> None:
        self._parts = Output(folder, "predict")
        self._key = key
        self._world = world
        self.check_hold = check_hold

    def add(self, content: bytes) -> None:
        def write() -> None:
            self.check_hold()
            with self._parts.adding(self._name(content)) as path:
                path.write_bytes(content)

        self._world.on_main(write)

    def read(self) -> Iterator[bytes]:
        """Yield the model's parts, on every rank. A damaged or missing one is left out, so its work is done again."""
        names = self._world.on_main(lambda: sorted(name for name in self._parts.owned() if name.startswith(self._key)))
        for name in names:
            content = b""
            if self._world.is_main:
                with suppress(FileNotFoundError):
                    content = (self._parts.folder / name).read_bytes()
            content = self._world.broadcast(content)
            if name == self._name(content):
                yield content

    def discard(self) -> None:
        """Delete all parts, those of other models too."""

        def remove() -> None:
            self._parts.sweep()
            self._parts.remove(self._parts.owned())
            self._parts.record.unlink()

        self._world.on_main(remove)

    def _name(self, content: bytes) -> str:
        return f"{self._key}-{xxhash.xxh3_64_hexdigest(content)}.arrows"


@contextmanager
def progress_towards(out: Place, key: str, world: World) -> Iterator[Progress]:
    """Keep a second job away from `out`. The folder is removed afterwards, unless it has parts to resume from."""
    folder = out.parent / f".fastnoisy-predict-{label_of(out.name)}.unfinished"
    with ExitStack() as stack:
        check_hold = stack.enter_context(exclusive_for_ranks(folder, world.on_main))
        if world.is_main and isinstance(folder, Path):
            stack.callback(_remove_if_empty, folder)
        yield Progress(folder, key, world, check_hold)


def _remove_if_empty(folder: Path) -> None:
    if entries(folder) in ({}, {LOCK: 0}):
        (folder / LOCK).unlink(missing_ok=True)
        with suppress(OSError):  # NFS keeps a deleted file under another name while it is open
            folder.rmdir()
