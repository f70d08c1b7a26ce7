"""Checking a data set's files against its manifest."""

from fastnoisy.errors import FastnoisyError
from fastnoisy.storage.files import entries, local_copy, sha256
from fastnoisy.storage.urls import Place

RESTORE = "Restore it from a copy, or shard the source again."


def check_files(folder: Place, listed: list[dict], *, checksums: bool) -> None:
    """Fail unless the files of these manifest entries are there, with their sizes and perhaps checksums."""
    sizes = entries(folder)
    faults = []
    for entry in listed:
        if (size := sizes.get(entry["name"])) is None:
            faults.append(f"{folder / entry['name']} is missing")
        elif size != entry["bytes"]:
            faults.append(f"{folder / entry['name']} has {size} bytes instead of {entry['bytes']}")
        elif checksums:
            with local_copy(folder / entry["name"]) as local:
                if sha256(local) != entry["sha256"]:
                    faults.append(f"{folder / entry['name']} does not match its checksum")
    if faults:
        more = f"; and {len(faults) - 10} more files" if len(faults) > 10 else ""
        raise FastnoisyError(f"The data set is damaged: {'; '.join(faults[:10])}{more}. {RESTORE}")
