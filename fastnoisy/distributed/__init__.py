"""Ranks, their collectives, and worker processes."""
