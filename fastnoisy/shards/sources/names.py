"""What the name of a file or a folder says: that it is an image, a split, an archive or clutter."""

import mimetypes
import re
from collections import defaultdict
from collections.abc import Iterable

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
IMAGE_EXTENSIONS = frozenset(
    (
        *("jpg", "jpeg", "jpe", "jfif", "png", "webp", "gif", "bmp", "tif", "tiff", "ppm", "pgm"),
        *("avif", "heic", "heif", "hif", "jp2", "img"),
    )
)
IMAGE_FOLDERS = frozenset(("images", "image", "imgs", "img", "jpegimages"))
"""Names that say what a folder holds, and not of which class."""
TAR_ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst")
ARCHIVE_ENDINGS = (".zip", *TAR_ENDINGS)
TABLE_ENDINGS = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".pq")

_FILLERS = IMAGE_FOLDERS | {"set", "data", "dataset", "split", "files", "photos"}
"""Words that leave a split's name one, as in training_set."""
_OTHER_EXTENSIONS = frozenset(
    (
        *("7z", "bz2", "gz", "rar", "tbz2", "tgz", "txz", "xz", "zst"),  # archives
        *("arrow", "cls", "db", "jsonl", "mdb", "names", "ndjson", "ods", "parquet", "pq", "xlsx"),  # tables
        *("ckpt", "h5", "mat", "npy", "npz", "onnx", "pkl", "pt", "pth", "safetensors", "tfrec", "tfrecord"),  # arrays
        *("cache", "ini", "ipynb", "lock", "log", "md", "toml", "yaml", "yml"),  # a project's own
    )
)
"""Files that lie among images, and that Python knows no type for."""
_NOTES = ("readme", "license", "licence", "citation", "copying")
_CLUTTER = frozenset(
    (
        *("__macosx", "icon\r"),  # macOS
        *("thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "system volume information"),  # Windows
        *("@eadir", "#recycle", "#snapshot"),  # Synology
        *("@recycle", "@__thumb", "@recently-snapshot"),  # QNAP
        "lost+found",
        "__pycache__",
    )
)


def is_clutter(name: str) -> bool:
    """Say whether a file system, an editor or a download has left this file or folder."""
    if name.startswith((".", "~$")):
        return name not in (".", "..")
    return name.casefold() in _CLUTTER or name.endswith("Zone.Identifier")


def extension_of(path: str) -> str:
    _, dot, extension = path.rpartition(".")
    return extension.lower() if dot and "/" not in extension else ""


def has_image_extension(path: str) -> bool:
    return extension_of(path) in IMAGE_EXTENSIONS


def is_note(path: str) -> bool:
    return path.rpartition("/")[2].partition(".")[0].casefold() in _NOTES


def may_be_image(path: str) -> bool:
    """Scraped images often have no extension, or an odd one."""
    extension = extension_of(path)
    if extension in IMAGE_EXTENSIONS:
        return True
    if extension in _OTHER_EXTENSIONS or is_note(path):
        return False
    return mimetypes.types_map.get(f".{extension}", "image/").startswith("image/")


def words_of(name: str) -> list[str]:
    """Split at digits, punctuation and the capitals of camel case."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def split_in(name: str) -> str | None:
    """Return the one split that a file's name mentions, as trainLabels.csv does."""
    splits = {SPLIT_NAMES[word] for word in words_of(name) if word in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else None


def split_folders(names: Iterable[str]) -> dict[str, str]:
    """Return the split of each of a folder's folders that is one.

    train_images and test1 are splits, and bullet_train is a class. seg_train is a split beside seg_test.
    """
    alike: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for name in names:
        if split := split_in(name):
            rest = tuple(word for word in words_of(name) if word not in SPLIT_NAMES and word not in _FILLERS)
            alike[rest][name] = split
    splits: dict[str, str] = {}
    for rest, group in alike.items():
        if not rest or len(set(group.values())) > 1:
            splits |= group
    return splits
