"""Pure functions from graph to graph: renaming, merging, selecting and adjusting."""
