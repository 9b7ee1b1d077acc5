"""Our config keys, loading and checking a config, and plug-ins."""
