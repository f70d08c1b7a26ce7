"""The error that reports a user's mistake."""

import difflib
from collections.abc import Iterable
from signal import Signals


class FastnoisyError(ValueError):
    """A mistake in the input or the settings. The message names the cause and the fix."""


class PreemptedError(FastnoisyError):
    """A signal stopped training, after a checkpoint."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal

    @classmethod
    def by(cls, signal: int, outcome: str) -> "PreemptedError":
        return cls(f"Stopped by {Signals(signal).name}, {outcome}. The same command resumes.", signal)


def unknown(kind: str, name: str, valid: Iterable[str]) -> FastnoisyError:
    """Return the error for a name that is not among `valid`, with the nearest one."""
    choices = list(valid)
    nearest = difflib.get_close_matches(name, choices, n=1, cutoff=0.0)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listing = f" The choices are: {', '.join(choices)}." if 0 < len(choices) <= 12 else ""
    return FastnoisyError(f"Unknown {kind} {name!r}.{hint}{listing}")
