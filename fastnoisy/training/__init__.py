"""Running a method: the loop, the engines, checkpoints, evaluation and metrics."""
