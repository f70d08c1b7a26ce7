"""The job that slurm_jobs.py trains. It has dropout and a target for each sample, which a resumed run must restore."""

import os
import time
from pathlib import Path

import micro_model  # noqa: F401 (it registers micro_cnn)

from fastnoisy.methods.elr import Elr


class Paced(Elr):
    def start_step(self, progress):
        """Dawdle until the file that HURRY names exists, so that the job outlasts what is done to it."""
        if not Path(os.environ["HURRY"]).exists():
            time.sleep(1)
