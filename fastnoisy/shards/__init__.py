"""The data set on disk: its format, its writer and the sources that it is made from."""
