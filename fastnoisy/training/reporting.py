"""What a run tells as it goes: its throughput, the lines of metrics.jsonl, and a message for each epoch."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Any

from fastnoisy.console import say
from fastnoisy.distributed.devices import peak_memory
from fastnoisy.distributed.world import World
from fastnoisy.loading.loader import Loader
from fastnoisy.settings import Settings
from fastnoisy.training.checkpoints import Position
from fastnoisy.training.metrics import MetricsLog
from fastnoisy.training.run_folder import RunFolder


class Interval:
    """The steps since the last line of the log."""

    def __init__(self, position: Position, loader: Loader) -> None:
        self._position = position
        self._loader = loader
        self.first_step = position.step_in_epoch
        self._images = position.backbone_images
        self._waited = loader.waited
        self._started = time.perf_counter()

    def throughput(self) -> dict[str, float]:
        seconds = time.perf_counter() - self._started
        return {
            "images_per_second": (self._position.backbone_images - self._images) / seconds,
            "data_wait": (self._loader.waited - self._waited) / seconds,
        }


class Reporter:
    def __init__(self, folder: RunFolder, settings: Settings, world: World) -> None:
        self._folder = folder
        self._settings = settings
        self._world = world
        self._log: MetricsLog | None = None
        self._time_zero = 0.0
        self.news: dict[str, Any] = {}
        """What the next line of the log has to add."""

    @contextmanager
    def logging(self, start: Position) -> Iterator[None]:
        """Run the clock and, on rank 0, the log, from where the run stands."""
        self._time_zero = time.perf_counter() - start.seconds
        if start.step or start.epoch:
            say(f"Resuming in epoch {start.epoch + 1}, after step {start.step}.")
            self.news["resumed_from_step"] = start.step
        self._log = MetricsLog(self._folder, start, self._settings) if self._world.is_main else None
        with closing(self._log) if self._log else nullcontext():
            yield

    def seconds(self) -> float:
        """Return the run's training time so far, over all its starts."""
        return time.perf_counter() - self._time_zero

    def write(self, position: Position, epoch: int, values: dict[str, Any]) -> None:
        counts = {"image_size": position.image_size, "backbone_images": position.backbone_images}
        line = {"step": position.step, "epoch": epoch} | values | counts | self.news
        self.news = {}
        if self._log is not None:
            position.metrics_bytes = self._log.write(line)

    def end_epoch(
        self, position: Position, epochs: int, values: dict[str, Any], score: dict[str, Any], images: int
    ) -> None:
        """Log a finished epoch's last step together with its validation. It trained on so many `images`."""
        line = values | {"val_accuracy": score["accuracy"]}
        message = f"Epoch {position.epoch}/{epochs}: val accuracy {score['accuracy']:.1%}"
        if other := score.get("other"):
            line[f"val_accuracy_on_{other['labels']}_labels"] = other["accuracy"]
            message += " ({accuracy:.1%} of {samples:,} by {labels} labels)".format(**other)
        if "with_given_label" in score:
            line["val_accuracy_with_given_label"] = score["with_given_label"]["accuracy"]
        if images:
            message += f", {images / values['train_seconds']:,.0f} images/s"
        line |= {"seconds": self.seconds(), "peak_memory": peak_memory(self._world.device)}
        self.write(position, position.epoch, line)
        say(message)

    def persist(self) -> None:
        if self._log is not None:
            self._log.persist()
