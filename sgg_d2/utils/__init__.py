"""Helpers that know nothing of scene graphs: errors, arrays, files, images and threads."""
