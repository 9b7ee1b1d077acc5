"""One module or subpackage for each file format. Readers never shift, clip or drop anything."""
