"""The review server's decisions, in SQLite. A step is what one key or click decides, and is on disk when it returns."""

import json
import sqlite3
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from fastnoisy.errors import FastnoisyError

_APPLICATION_ID = int.from_bytes(b"fnsy")
"""SQLite keeps it in the header, where it marks the file as ours."""
_SCHEMA = f"""
BEGIN IMMEDIATE;
PRAGMA application_id = {_APPLICATION_ID};
CREATE TABLE IF NOT EXISTS steps (
    time INTEGER PRIMARY KEY,  -- milliseconds since 1970
    reviewer TEXT NOT NULL,
    applied INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE IF NOT EXISTS decisions (
    time INTEGER NOT NULL REFERENCES steps,
    path TEXT NOT NULL,
    image_id TEXT NOT NULL,
    action TEXT NOT NULL,  -- empty where the decision before it is withdrawn
    label TEXT NOT NULL,
    PRIMARY KEY (time, path)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS decisions_by_path ON decisions (path);
CREATE INDEX IF NOT EXISTS steps_by_reviewer ON steps (reviewer, applied);
COMMIT;
"""


class Entry(NamedTuple):
    path: str
    image_id: str
    action: str
    label: str
    time: int = 0


class DecisionLog:
    """The caller keeps threads from using it at the same time. Other processes may use the file."""

    def __init__(self, path: Path) -> None:
        self._database = sqlite3.connect(path, check_same_thread=False)
        try:
            is_ours = self._value("PRAGMA application_id") == _APPLICATION_ID or not path.stat().st_size
        except sqlite3.DatabaseError as error:
            self.close()
            raise FastnoisyError(f"{path} is not a review's database ({error}). Move it away.") from None
        if not is_ours:
            self.close()
            raise FastnoisyError(f"{path} was not written by `fastnoisy review`, which needs that name. Move it away.")
        self._database.executescript(_SCHEMA)

    def close(self) -> None:
        self._database.close()

    def _value(self, query: str, *parameters: object) -> int:
        """Return 0 for NULL."""
        return self._database.execute(query, parameters).fetchone()[0] or 0

    def revision_by_others(self) -> int:
        """Return a number that changes when another process writes."""
        return self._value("PRAGMA data_version")

    def last_time(self) -> int:
        return self._value("SELECT max(time) FROM steps")

    def add(self, reviewer: str, entries: Iterable[Entry]) -> int:
        """Write a step, and return its time. No two steps have the same."""
        with self._database:
            step = self._database.execute(
                "INSERT INTO steps (time, reviewer) SELECT max(?, coalesce(max(time), 0) + 1), ? FROM steps",
                (time.time_ns() // 1_000_000, reviewer),
            ).lastrowid
            assert step is not None
            self._database.executemany(
                "INSERT INTO decisions (path, image_id, action, label, time) VALUES (?, ?, ?, ?, ?)",
                (entry._replace(time=step) for entry in entries),
            )
        return step

    def undoable(self, reviewer: str) -> int:
        """Return the time of the reviewer's last step that is not applied, or 0."""
        return self._value("SELECT max(time) FROM steps WHERE reviewer = ? AND applied = 0", reviewer)

    def undo(self, reviewer: str) -> list[str]:
        """Delete that step, and return its paths."""
        step = (self.undoable(reviewer),)
        with self._database:
            paths = [path for (path,) in self._database.execute("SELECT path FROM decisions WHERE time = ?", step)]
            self._database.execute("DELETE FROM decisions WHERE time = ?", step)
            self._database.execute("DELETE FROM steps WHERE time = ?", step)
        return paths

    def pending(self, paths: list[str] | None = None) -> list[Entry]:
        """Return the last decision on each path, unless it is withdrawn or applied."""
        query = "SELECT path, image_id, action, label, time FROM decisions JOIN steps USING (time) WHERE NOT applied"
        if paths is None:
            rows = self._database.execute(f"{query} ORDER BY time")
        else:
            among = "path IN (SELECT value FROM json_each(?))"
            rows = self._database.execute(f"{query} AND {among} ORDER BY time", (json.dumps(paths),))
        last = {entry.path: entry for entry in map(Entry._make, rows)}
        return [entry for entry in last.values() if entry.action]

    def mark_applied(self, until: int) -> None:
        with self._database:
            self._database.execute("UPDATE steps SET applied = 1 WHERE time <= ? AND NOT applied", (until,))

    def recover(self, applied_times: list[int]) -> None:
        """Mark what a server applied just before it was killed. Applying takes all the steps up to its last."""
        query = "SELECT max(time) FROM steps WHERE time IN (SELECT value FROM json_each(?))"
        self.mark_applied(self._value(query, json.dumps(applied_times)))
