"""A reader for each format. Each turns a set of files into a `Source`."""
