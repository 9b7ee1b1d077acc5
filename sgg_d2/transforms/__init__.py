"""Pure functions that turn one scene graph into another, by renaming, selecting or rescoring."""
