"""Deciding how a folder of images is labelled: by tables, by a file beside each image, or by its folders.

Where two of them give different labels, the user is asked.
"""

import posixpath
import re
from collections.abc import Iterable
from itertools import islice

import numpy as np

from fastnoisy.console import say
from fastnoisy.errors import FastnoisyError
from fastnoisy.shards.format import ABSENT, MAX_CLASSES
from fastnoisy.shards.sources import folders, sidecars, table
from fastnoisy.shards.sources.file_tree import Tree, at_top, ending_with, in_folders, top_folders
from fastnoisy.shards.sources.listing import Columns, Draft, Listing
from fastnoisy.shards.sources.markers import UNLABELLED_NAMES, without_markers
from fastnoisy.shards.sources.names import (
    SPLIT_NAMES,
    TABLE_ENDINGS,
    is_note,
    split_folders,
    split_in,
)
from fastnoisy.shards.sources.origins import Files
from fastnoisy.shards.sources.rows import Rows
from fastnoisy.shards.sources.table_labels import NoLabelColumnError, label_fields
from fastnoisy.shards.sources.unsupported import remedy_for
from fastnoisy.shards.sources.walking import unnamed
from fastnoisy.storage.table_reading import open_text
from fastnoisy.storage.text_table import NotATableError
from fastnoisy.storage.texts import NOT_FOUND

_DECLARED_TABLES = ("metadata.csv", "metadata.jsonl", "metadata.parquet", table.ROBOFLOW_TABLE)
"""Hugging Face's and Roboflow's, which label the images beside them at any depth."""
_OUR_COLUMNS = {"given_label_used", "error_probability", "other_path", "probability", "action"}
"""Of predictions, audits and decisions, which people keep beside their images."""
_MOST_TABLES = 20
"""That are opened to see whether they list images."""
MOST_PREVIEWS = 10
"""Loose images that a wrapper folder may have beside it."""
_TRIED_SIDECARS = 20
_PEEK_CHARACTERS = 2**16


def read(tree: Tree, columns: Columns, workers: int) -> Listing | str:
    """Return the listing, or the name of a wrapper folder in which to start again."""
    level = columns.given if columns.given in folders.LEVELS and not columns._replace(given=None).are_named else None
    wrapper = _wrapper(tree, columns, level)
    parts = [] if level else _open_tables(tree, columns, wrapper)
    if wrapper and not parts:
        return wrapper
    if parts and (listing := _from_tables(tree, parts, columns)):
        return listing
    if not level and (listing := _from_sidecars(tree, columns, workers)):
        return listing
    if not level and columns.are_named:
        raise FastnoisyError(
            f"{tree.root} has no table that lists its images. For class folders, --label-column is `folder` or "
            f"`subfolder`. {remedy_for(tree.root, tree.others)}"
        )
    return _from_folders(tree, columns, level)


def _wrapper(tree: Tree, columns: Columns, level: str | None) -> str | None:
    """Return the one folder that holds everything, as after unpacking an archive, unless it is a class or a split."""
    content = tree.photos or tree.images + tree.others
    tops = top_folders(content)
    if len(tops) != 1 or len(at_top(content)) > MOST_PREVIEWS:
        return None
    (top,) = tops
    if top in columns.earlier_classes or top.casefold() in UNLABELLED_NAMES:
        return None
    inner = {folder.split("/")[1] for folder in content.folders[0] if "/" in folder}
    if split := split_folders([top]).get(top):
        holds_splits = len(set(split_folders(inner).values())) > 1
        is_only_a_name = split != "train" and top.casefold() not in SPLIT_NAMES and not columns.earlier_classes
        return top if holds_splits or (inner and is_only_a_name) else None  # as test_data/ may be
    has_table = any(path.startswith(f"{top}/") for path in ending_with(tree.others, TABLE_ENDINGS))
    if not inner:
        return top if has_table or not (tree.photos or columns.earlier_classes) else None
    if not columns.earlier_classes or has_table or split_folders(inner) or inner & set(columns.earlier_classes):
        return top
    if level is None and not all(name.isdecimal() for name in inner):
        raise FastnoisyError(
            f"{tree.root} has one folder, {top}, with folders in it. If {top!r} is a new class, add --label-column "
            f"folder. If {min(inner)!r} is, name {tree.root / top} as SOURCE."
        )
    return None


def _open_tables(tree: Tree, columns: Columns, wrapper: str | None) -> list[table.Part]:
    """Return the tables that list the tree's images. Those inside a wrapper are read from there."""
    paths = ending_with(tree.label_files, TABLE_ENDINGS)
    paths = [path for path in paths if not (wrapper and path.startswith(f"{wrapper}/"))]
    declared = [path for path in paths if posixpath.basename(path) in _DECLARED_TABLES]
    root, base = table.image_root(tree.root, columns)
    images = table.searcher(root, base) if columns.image_root else lambda: tree.images
    parts = {}
    for path in declared or [path for path in paths if path.count("/") <= 1][:_MOST_TABLES]:
        try:
            part = table.open_part(tree.root / path, columns, root, base or posixpath.dirname(path), images)
        except FastnoisyError as error:
            by_folders = _labelled_folders(tree)
            is_foreign = isinstance(error, NotATableError)
            has_classes = by_folders is not None and not _are_numbered(by_folders)
            if (is_foreign and has_classes) if declared else (is_foreign or has_classes):
                continue  # it is named as not read
            raise FastnoisyError(f"{error} {folders.IF_CLASSES}" if by_folders else error) from None
        if part.is_found and part.keys and (declared or _OUR_COLUMNS.isdisjoint(part.table.columns)):
            parts[path] = part
    if declared or len(parts) <= 1:
        return list(parts.values())
    by_split = {path: part for path, part in parts.items() if split_in(path)}
    if sorted(map(str, map(split_in, by_split))) in (["test", "train"], ["train", "val"], ["test", "train", "val"]):
        return list(by_split.values())
    raise FastnoisyError(
        f"{tree.root} has several tables that list its images: {', '.join(parts)}. "
        f"Name one as SOURCE. {folders.IF_CLASSES}"
    )


def _from_tables(tree: Tree, parts: list[table.Part], columns: Columns) -> Listing | None:
    """Return None if the class folders say all that the tables do."""
    is_declared = parts[0].source.name in _DECLARED_TABLES
    root, _ = table.image_root(tree.root, columns) if columns.image_root else (tree.root, "")
    by_folders = _labelled_folders(tree)
    try:
        draft = table.combine(parts[0].source if len(parts) == 1 else tree.root, root, parts, columns)
    except NoLabelColumnError as error:
        if by_folders and not is_declared and not _are_numbered(by_folders):
            return None
        raise FastnoisyError(f"{error} {folders.IF_CLASSES}") from None
    if by_folders and not draft.has_labels and not is_declared:
        return None
    if by_folders and not is_declared and not columns.are_named:
        labels = _folder_labels(tree, draft, by_folders, parts[0].source, f"name {parts[0].source} as SOURCE")
        if (labels != ABSENT).all() and len(labels) < (by_folders.rows.given != ABSENT).sum():
            return None
    if root is tree.root:
        _add_untouched(tree, draft, by_folders if not is_declared else None)
    table.train_if_alone(draft, parts, columns)
    if not draft.has_labels and not columns.earlier_classes:
        raise FastnoisyError(f"{parts[0].source} has no labels. {folders.IF_CLASSES}")
    read = {str(part.source) for part in parts}
    name_unread(path for path in tree.label_files if str(tree.root / path) not in read)
    return draft.build(Files(root), unnamed(tree.images, draft.named_keys()) if root is tree.root else None)


def _labelled_folders(tree: Tree) -> Draft | None:
    """Return the tree read as class folders, if it can be."""
    try:
        draft = folders.read(tree.root, tree.images)
    except FastnoisyError:
        return None
    return draft if len(draft.rows.names_in("given")) > 1 else None


def _are_numbered(draft: Draft) -> bool:
    """Folders with numbers in their names may be batches as well as classes."""
    return all(any(map(str.isdecimal, name)) for name in draft.rows.names_in("given"))


def _folder_labels(tree: Tree, draft: Draft, by_folders: Draft, file: object, remedy: str) -> np.ndarray:
    """Return the label that each of the draft's rows has in `by_folders`. Refuse a row that has another itself."""
    rows, others = draft.rows, by_folders.rows
    found = rows.keys.index_in(others.keys)
    labels = np.where(found == NOT_FOUND, ABSENT, others.given[found])
    folded = {name.casefold(): number for number, name in enumerate([*rows.names, *others.names])}
    own, other = (np.array([*(folded[n.casefold()] for n in each.names), ABSENT], np.int32) for each in (rows, others))
    differing = np.flatnonzero((labels != ABSENT) & (rows.given != ABSENT) & (own[rows.given] != other[labels]))
    if len(differing):
        row = differing[0 if draft.mentions is None else draft.mentions[differing].argmin()]
        raise FastnoisyError(
            f"In {tree.root}, {rows.keys[row]} is {others.names[labels[row]]!r} by its folder and "
            f"{rows.names[rows.given[row]]!r} by {file}. To use the latter, {remedy}. {folders.IF_CLASSES}"
        )
    return labels


def _add_untouched(tree: Tree, draft: Draft, by_folders: Draft | None) -> None:
    """Add the split folders of which no table lists an image, such as a flat test/."""
    touched = top_folders(draft.rows.keys)
    tops = split_folders(top_folders(tree.images))
    held = draft.rows.splits()
    if untouched := {top for top, split in tops.items() if top not in touched and split not in held}:
        rest = folders.read(tree.root, in_folders(tree.images, lambda folder: folder.partition("/")[0] in untouched))
        if rest.has_labels and not by_folders and _are_numbered(rest):
            return  # they may be batches, and are reported as unlisted
        draft.rows = Rows.joined([draft.rows, rest.rows])
        draft.layout += f"; {rest.layout}"


def _from_sidecars(tree: Tree, columns: Columns, workers: int) -> Listing | None:
    if (samples := sidecars.find_samples(tree.images, tree.others, columns)) is None:
        return None
    count = len(tree.images)
    (tried,) = sidecars.scan_files(tree.root, samples.take(np.arange(0, count, count // _TRIED_SIDECARS + 1)), columns)
    by_folders = _labelled_folders(tree)
    if by_folders and _are_numbered(by_folders):
        by_folders = None
    if by_folders and not any(columns.labels) and tried.fields.isdisjoint(["cls", *label_fields(columns)]):
        return None
    scans = sidecars.scan_files(tree.root, samples, columns, workers)
    try:
        draft = sidecars.collect(tree.root, scans, columns, "a file beside each image")
    except sidecars.NoLabelsError as error:
        raise FastnoisyError(f"{error} {folders.IF_CLASSES}") from None
    if by_folders and not any(columns.labels):
        field = "cls" if "cls" in tried.fields else "label"
        _folder_labels(tree, draft, by_folders, "the file beside it", f"add --label-column {field}")
    for report in ending_with(tree.others, (".parquet",)):
        draft.rejected += sidecars.failed_downloads(tree.root / report, report.removesuffix(".parquet"))
    return draft.build(Files(tree.root))


def _from_folders(tree: Tree, columns: Columns, level: str | None) -> Listing:
    label_files = tree.label_files

    def remedy() -> str:
        return remedy_for(tree.root, (path for path in tree.others if not is_note(path)))

    try:
        draft = folders.read(tree.root, tree.images, level)
    except FastnoisyError as error:
        raise FastnoisyError(
            f"{error} {remedy()}" if label_files or "no class folders" in str(error) else error
        ) from None
    draft.rows = without_markers(draft.rows, columns.earlier_classes)
    classes = draft.rows.names_in("given")
    if not classes and not (columns.earlier_classes and draft.rows and (level or not label_files)):
        raise FastnoisyError(f"{tree.root} has no class folders with images in them. {remedy()}")
    if level is None and len(classes) == 1 and label_files and not classes & set(columns.earlier_classes):
        only = classes.pop()
        raise FastnoisyError(f"{tree.root} has only one class folder, {only!r}. {folders.IF_CLASSES} {remedy()}")
    lists = (path for path in islice(label_files, _MOST_TABLES) if "/" not in path and _lists_images(tree, path))
    if level is None and _are_numbered(draft) and (listing := next(lists, None)):
        raise FastnoisyError(
            f"The numbered folders of {tree.root} may be batches, since {listing} lists their images. "
            f"{folders.IF_CLASSES} If it has the labels, name it: fastnoisy shard {tree.root / listing} DATA"
        )
    flat = draft.rows.splits() - draft.rows.splits(draft.rows.given != ABSENT)
    if level is None and flat and (unread := next((path for path in label_files if split_in(path) in flat), None)):
        raise FastnoisyError(
            f"The {split_in(unread)} images of {tree.root} are in no class folders, and {unread} may hold their "
            "labels. Write them as a table beside it, with the columns path and label. To keep the images unlabelled, "
            "add --label-column folder."
        )
    name_unread(label_files)
    return draft.build(Files(tree.root), unnamed(at_top(tree.images), ()))


def _lists_images(tree: Tree, path: str) -> bool:
    """Say whether the start of a file has an image's name. A short stem, such as 1, could be a class's number."""
    try:
        with open_text(tree.root / path) as file:
            words = set(re.split(r"""[\s,;|:"'/\\]+""", file.read(_PEEK_CHARACTERS)))
    except NotATableError:
        return False
    names = (image.rpartition("/")[2] for image in tree.images)
    long_words = {word for word in words if len(word) > len(str(MAX_CLASSES))}
    return any(name in words or name.rpartition(".")[0] in long_words for name in names)


def name_unread(unread: Iterable[str]) -> None:
    if paths := list(islice(unread, 4)):
        names = ", ".join(paths[:3]) + (" and more" if len(paths) > 3 else "")
        say(f"Not read: {names}. If the labels or the splits are there, name a table of them as SOURCE.")
