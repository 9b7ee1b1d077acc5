"""`python -m sgg_d2` is `sgg-d2`."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main())
