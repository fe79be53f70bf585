"""`python -m optzero` is the command `optzero`."""

import sys

from optzero.cli import main

if __name__ == "__main__":
    sys.exit(main())
