"""A list of millions of strings, such as paths, with no Python object for each."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastnoisy.storage import spilling

NOT_FOUND = -1
_BYTES = pa.large_binary()
_SAMPLES_FOR_PIVOT = 32
"""With so many, the parts of a sample sort are within about a half of their mean size."""


class Texts:
    """The strings are kept as bytes, since a file's name may not be valid UTF-8. They sort as Python's do."""

    def __init__(self, cells: pa.ChunkedArray) -> None:
        """Take a column of strings or bytes that has no nulls."""
        self.cells = cells.cast(_BYTES)

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Texts":
        if isinstance(texts, Texts):
            return texts
        return cls._from_blocks(map(_encoded, spilling.in_blocks(texts)))

    @classmethod
    def joined(cls, parts: Iterable["Texts"]) -> "Texts":
        return cls._from_blocks(part.cells for part in itertools.chain([cls.of(())], parts))

    @classmethod
    def _from_blocks(cls, blocks: Iterable[pa.Array | pa.ChunkedArray]) -> "Texts":
        return cls(spilling.spilled(pa.table({"": block}) for block in blocks).column(0))

    def __len__(self) -> int:
        return len(self.cells)

    def __iter__(self) -> Iterator[str]:
        return itertools.chain.from_iterable(map(_decoded, self.blocks()))

    def __getitem__(self, row: int) -> str:
        return self.cells[row].as_py().decode(errors="surrogatepass")

    def __add__(self, other: "Texts") -> "Texts":
        return Texts.joined([self, other]) if len(other) else self

    def blocks(self) -> Iterator[pa.Array]:
        return spilling.column_blocks(self.cells)

    def between(self, start: int, end: int) -> list[str]:
        texts = list(Texts(self.cells[start:end]))
        spilling.release_pages()
        return texts

    def take(self, rows: np.ndarray) -> "Texts":
        return Texts(spilling.take_cells(self.cells, rows))

    def filter(self, is_kept: np.ndarray) -> "Texts":
        if is_kept.all():
            return self
        masks = (is_kept[rows] for rows in spilling.block_slices(len(self)))
        return Texts._from_blocks(block.filter(mask) for block, mask in zip(self.blocks(), masks, strict=True))

    def test(self, predicate: Callable[[str], object]) -> np.ndarray:
        return np.fromiter(map(predicate, self), bool, len(self))

    def matches(self, pattern: str) -> np.ndarray:
        """Say which strings have a match of a regular expression, in RE2's syntax, on their bytes."""
        return spilling.computed(self.cells, lambda block: pc.match_substring_regex(block, pattern))

    def map(self, function: Callable[[str], str], *, changes: str = "") -> "Texts":
        """Apply a function. It is spared if it `changes` only the strings that match a pattern, and none does."""
        return self if changes and not self.matches(changes).any() else Texts.of(map(function, self))

    def is_unicode(self) -> np.ndarray:
        """Say which strings have no lone surrogate, which is how Python holds a byte that is not UTF-8."""

        def compute(block: pa.Array) -> np.ndarray:
            try:
                block.cast(pa.large_string())
            except pa.ArrowInvalid:
                return np.array([text.encode(errors="replace").decode() == text for text in _decoded(block)])
            return np.ones(len(block), bool)

        return spilling.computed(self.cells, compute)

    def as_strings(self) -> pa.ChunkedArray:
        """Return an Arrow column of strings, which must be Unicode."""
        return pa.chunked_array([block.cast(pa.large_string()) for block in self.blocks()])

    def numbered(self) -> tuple[list[str], np.ndarray]:
        """Return the distinct strings in the order in which they appear, and each row's place among them."""
        return self._numbered(lambda block: block)

    @cached_property
    def folders(self) -> tuple[list[str], np.ndarray]:
        """What comes before the last slash, numbered. It is "" where there is no slash."""
        return self._numbered(lambda block: _around_last(block, "/")[0])

    def test_endings(self, predicate: Callable[[str], bool]) -> np.ndarray:
        """Test each string's end from its last dot on, once for each distinct end. With no dot, the end is a dot."""

        def compute(block: pa.Array) -> np.ndarray:
            encoded = _around_last(block, ".")[1].dictionary_encode()
            passes = [predicate(f".{ending}") for ending in _decoded(encoded.dictionary)]
            return np.array(passes, bool)[encoded.indices.to_numpy()]

        return spilling.computed(self.cells, compute)

    def _numbered(self, part: Callable[[pa.Array], pa.Array]) -> tuple[list[str], np.ndarray]:
        numbers: dict[str, int] = {}

        def compute(block: pa.Array) -> np.ndarray:
            encoded = part(block).dictionary_encode()
            own = [numbers.setdefault(text, len(numbers)) for text in _decoded(encoded.dictionary)]
            return np.array(own, np.int32)[encoded.indices.to_numpy()]

        places = spilling.computed(self.cells, compute)
        return list(numbers), places

    def repeats(self) -> np.ndarray:
        """Say which strings equal the one before."""
        return self._against_previous(pc.equal)

    def _against_previous(self, compare: Callable[[pa.Array, pa.Array], pa.Array]) -> np.ndarray:
        flags = [np.zeros(min(len(self), 1), bool)]
        later, earlier = self.cells[1:], self.cells[:-1]
        for own, previous in zip(spilling.column_blocks(later), spilling.column_blocks(earlier), strict=True):
            flags.append(np.asarray(compare(own, previous)))
        return np.concatenate(flags)

    def order(self) -> np.ndarray:
        """Return the rows in stable sorted order, by a sample sort whose parts are of about a block."""
        if not self._against_previous(pc.less).any():
            return np.arange(len(self))
        count = spilling.block_count(len(self))
        sampled = np.linspace(0, len(self) - 1, count * _SAMPLES_FOR_PIVOT).astype(np.int64)
        pivots = np.sort(_objects(self.take(sampled).cells))[_SAMPLES_FOR_PIVOT::_SAMPLES_FOR_PIVOT]
        numbers = spilling.computed(self.cells, lambda block: pivots.searchsorted(_objects(block)).astype(np.uint16))
        parts = self._parts(numbers, count)
        return np.concatenate([rows[pc.sort_indices(part.cells.combine_chunks()).to_numpy()] for rows, part in parts])

    def sorted(self) -> "Texts":
        return self.take(self.order())

    def index_in(self, known: "Texts") -> np.ndarray:
        """Return the first row of `known` that equals each string, or NOT_FOUND."""
        found = np.full(len(self), NOT_FOUND)
        if len(self) and len(known):
            for (rows, own), (known_rows, others) in self.paired_with(known):
                places = pc.index_in(own.cells, others.cells).fill_null(NOT_FOUND).to_numpy()
                found[rows] = np.append(known_rows, NOT_FOUND)[places]
        return found

    def paired_with(self, others: "Texts", key: Callable[[str], Any] | None = None) -> Iterator[tuple["Part", "Part"]]:
        """Cut both lists into parts of about a block, as for a hash join. Strings with equal keys meet in one pair."""
        count = spilling.block_count(max(len(self), len(others)))

        def parts(texts: Texts) -> Iterator[Part]:
            if count == 1:
                return iter([(np.arange(len(texts)), texts)])
            hashes = np.fromiter(map(hash, map(key, texts) if key else texts), np.int64, len(texts))
            return texts._parts((hashes % count).astype(np.uint16), count)

        return zip(parts(self), parts(others), strict=True)

    def _parts(self, numbers: np.ndarray, count: int) -> Iterator["Part"]:
        places = spilling.places_by_number(numbers, count)
        grouped = self.take(np.concatenate(places)).cells
        start = 0
        for rows in places:
            yield rows, Texts(grouped.slice(start, len(rows)))
            spilling.release_pages()
            start += len(rows)


Part = tuple[np.ndarray, Texts]
"""Rising row numbers, and their strings."""


def _encoded(texts: list[str]) -> pa.Array:
    try:
        return pa.array(texts, _BYTES)
    except UnicodeEncodeError:
        return pa.array([text.encode(errors="surrogatepass") for text in texts], _BYTES)


def _decoded(block: pa.Array) -> list[str]:
    try:
        return _objects(block.cast(pa.large_string())).tolist()
    except pa.ArrowInvalid:
        return [cell.decode(errors="surrogatepass") for cell in _objects(block)]


def _objects(cells: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """This is several times as fast as `to_pylist`."""
    return cells.to_numpy(zero_copy_only=False)


def _around_last(block: pa.Array, separator: str) -> tuple[pa.Array, pa.Array]:
    """Return what comes before and after the last separator. Both are "" where there is none."""
    pieces = pc.split_pattern(block, separator, max_splits=1, reverse=True)
    starts = pieces.offsets.to_numpy()
    is_whole = np.diff(starts) == 1
    before, after = (pieces.values.take(pa.array(starts[:-1] + side, mask=is_whole)) for side in (0, 1))
    return before.fill_null(b""), after.fill_null(b"")
