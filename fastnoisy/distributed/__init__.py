"""Ranks, their devices and collectives, and worker processes."""
