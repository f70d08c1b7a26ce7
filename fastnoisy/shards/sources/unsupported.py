"""The remedies for sources that are not read."""

from collections.abc import Iterable

from fastnoisy.shards.sources.names import ARCHIVE_ENDINGS, IMAGE_EXTENSIONS, TABLE_ENDINGS, extension_of

WRITE_A_TABLE = "Write a table with the columns path and label, and name it as SOURCE."
DOWNLOAD_FIRST = (
    "fastnoisy downloads no images. Fetch them with img2dataset, keeping the labels by its --save_additional_columns, "
    "and name its output folder as SOURCE."
)
_BOXES = f"Boxes and masks (COCO, Pascal VOC, YOLO) give an image no one class. {WRITE_A_TABLE}"
_KINDS = (
    ("7z rar", "an archive of a kind that is not read", "Unpack it, and name the folder."),
    ("gz bz2 xz zst", "compressed", "Decompress it, and name what comes out."),
    ("xlsx xlsm xls ods numbers", "a spreadsheet", "Save the sheet as CSV UTF-8, and name that file."),
    ("arrow feather", "an Arrow file", "Write it as Parquet, with datasets' `to_parquet`, and name that file."),
    ("tfrecord tfrecords tfrec rec mdb lmdb beton", "a file of records", "Write its images to class folders."),
    ("npy npz h5 hdf5 mat pt pth", "a file of arrays", f"Save any images in it as PNG files. {WRITE_A_TABLE}"),
    ("pkl pickle", "a pickle, which could run code", f"Save any images in it as PNG files. {WRITE_A_TABLE}"),
    ("xml yaml yml", "a description in XML or YAML", _BOXES),
    ("dcm nii", "a medical scan", "Convert the scans to PNG, with the window that suits them."),
    ("mp4 mov avi mkv webm", "a video", "Write its frames to class folders, as with ffmpeg."),
    ("pdf", "a PDF", "Write its pages to class folders, as with pdftoppm."),
)
_BY_EXTENSION = {extension: (kind, remedy) for extensions, kind, remedy in _KINDS for extension in extensions.split()}


def why_unread(path: str) -> str | None:
    """Return the end of a sentence about a file that is named as SOURCE, if its kind is known and not read."""
    extension = extension_of(path)
    if extension in IMAGE_EXTENSIONS:
        return "is one image. Name a folder of class folders, or a table of labels."
    if ".tfrecord-" in path:  # as in train.tfrecord-00000-of-00008
        extension = "tfrecord"
    if extension not in _BY_EXTENSION or path.casefold().endswith(ARCHIVE_ENDINGS):
        return None
    return "is {}. {}".format(*_BY_EXTENSION[extension])


def remedy_for(folder: object, files: Iterable[str]) -> str:
    """Return what to do about a folder that gave no labels, judging by its files that are no images."""
    files = sorted(files, key=lambda path: (path.count("/"), path))
    archive = next((path for path in files if path.casefold().endswith(ARCHIVE_ENDINGS)), None)
    if table := next((path for path in files if path.casefold().endswith(TABLE_ENDINGS)), None):
        flag = f" --image-root {folder}/{archive}" if archive else ""
        return f"To read labels from a table, name it: fastnoisy shard {folder}/{table} DATA{flag}"
    if archive:
        return f"It has archives, such as {archive}. Name one as SOURCE, or unpack them."
    if boxes := next(filter(_may_hold_boxes, files), None):
        return f"It has annotations, such as {boxes}. {_BOXES}"
    for path in files:
        if reason := why_unread(path):
            return f"Its {path} {reason}"
    if listing := next((path for path in files if extension_of(path) in ("json", "txt")), None):
        return f"If {listing} lists the labels, name it: fastnoisy shard {folder}/{listing} DATA"
    return f"Put the images in a folder for each class, or name a table: fastnoisy shard {folder}/labels.csv DATA"


def _may_hold_boxes(path: str) -> bool:
    folded = path.casefold()
    is_coco = folded.endswith(".json") and ("coco" in folded or "instances" in folded)
    is_yolo = folded.endswith(".txt") and "labels" in folded.split("/")[:-1]
    return is_coco or is_yolo or folded.endswith(".xml")
