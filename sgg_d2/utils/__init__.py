"""General utilities for errors, arrays, files, images and threads, independent of scene graphs."""
