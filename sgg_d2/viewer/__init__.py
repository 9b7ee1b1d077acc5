"""Pictures of scene graphs."""
