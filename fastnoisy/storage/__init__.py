"""URLs, atomic files, locks, the ownership of outputs, and reading and writing tables."""
