"""Compare-and-swap on an object: a write that succeeds only if the object is still the version that was read.

S3 does this with If-Match and If-None-Match, and Google Cloud Storage with generations. Any other store gets a plain
write, and some S3 look-alikes silently ignore the condition. `enforces_conditions` finds out which kind a store is.
"""

from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any

from fastnoisy.storage.urls import Url

_S3 = ("s3", "s3a")
_GCS = ("gs", "gcs")
_UNUSED_VERSION = "1"
"""No object has it: an ETag is a hash, and a generation is a time in microseconds."""
_CLOCK_RESOLUTION = 1.0
"""HTTP dates are in whole seconds."""


@dataclass(frozen=True)
class Snapshot:
    content: bytes
    version: str
    """The ETag or the generation."""
    age: float
    """A lower bound on the seconds since the last write, by the store's own clock. It is 0 where that is unknown."""


def read_snapshot(url: Url) -> Snapshot | None:
    """Return None if the object does not exist."""
    try:
        # The version is read first. If a write comes between the two reads, a swap on that version fails, as it must.
        version, age = url.call(_s3_version if url.scheme in _S3 else _generation)
        return Snapshot(url.read_bytes(), version, age)
    except FileNotFoundError:
        return None


def write_if(url: Url, content: bytes, version: str | None) -> bool:
    """Write if the object has that version or, for None, does not exist. Return False if the store refuses.

    If a reply is lost, the retry is refused although the first attempt succeeded. So after False, read the object.
    """

    def write(fs: Any, path: str) -> bool:
        try:
            fs.pipe_file(path, content, **_condition(url, version))
        except FileNotFoundError:
            if version is None:  # then it is the bucket that is missing
                raise
            return False
        except (OSError, TypeError) as error:
            if _is_refusal(error):
                return False
            if not _is_unsupported(error):
                raise
            fs.pipe_file(path, content)
        return True

    return url.call(write)


def delete_if(url: Url, version: str) -> None:
    """Delete the object, unless the store can tell that it no longer has that version."""

    def delete_on_s3(fs: Any, path: str) -> None:
        bucket, key, _ = fs.split_path(path)
        try:
            fs.call_s3("delete_object", Bucket=bucket, Key=key, IfMatch=version)
        except OSError as error:
            if _is_unsupported(error):
                fs.rm_file(path)
            elif not _is_refusal(error):
                raise

    with suppress(FileNotFoundError):
        if url.scheme in _S3:
            url.call(delete_on_s3)
        else:
            url.unlink()


def enforces_conditions(url: Url, content: bytes) -> bool:
    """Test the store with two writes that it must refuse. The object exists, and may be overwritten with `content`."""
    return not write_if(url, content, None) and not write_if(url, content, _UNUSED_VERSION)


def _s3_version(fs: Any, path: str) -> tuple[str, float]:
    bucket, key, _ = fs.split_path(path)
    reply = fs.call_s3("head_object", Bucket=bucket, Key=key)
    now = reply["ResponseMetadata"]["HTTPHeaders"].get("date")
    seconds = (parsedate_to_datetime(now) - reply["LastModified"]).total_seconds() if now else 0.0
    return reply["ETag"], max(seconds - _CLOCK_RESOLUTION, 0.0)


def _generation(fs: Any, path: str) -> tuple[str, float]:
    return str(fs.info(path).get("generation", "")), 0.0


def _condition(url: Url, version: str | None) -> dict[str, Any]:
    if url.scheme in _S3:
        return {"IfNoneMatch": "*"} if version is None else {"IfMatch": version}
    if url.scheme in _GCS:
        return {"if_generation_match": int(version or 0)}  # generation 0 means that there is no object
    return {}


def _is_refusal(error: Exception) -> bool:
    is_gcs_refusal = isinstance(error, FileExistsError) or type(error).__name__ == "GenerationMismatchError"
    return is_gcs_refusal or _s3_status(error) == HTTPStatus.PRECONDITION_FAILED


def _is_unsupported(error: Exception) -> bool:
    """The TypeError comes from a gcsfs that is too old to take a generation."""
    return isinstance(error, TypeError) or _s3_status(error) == HTTPStatus.NOT_IMPLEMENTED


def _s3_status(error: Exception) -> int | None:
    """s3fs raises an OSError whose cause is botocore's error, which has the HTTP status."""
    response = getattr(error.__cause__, "response", None) or {}
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
