"""Run an unedited program on the drop-ins: python -m voxloom.compat NAMES SCRIPT [ARGUMENT ...]

NAMES is "all", or names joined by commas, such as "spconv,torch_scatter". Whatever follows goes to Python, so
`-m MODULE` and `-c CODE` work too.
"""

import os
import sys

from voxloom.compat import install


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    try:
        install(sys.argv[1])
    except ValueError as error:
        sys.exit(str(error))
    os.execv(sys.executable, [sys.executable, *sys.argv[2:]])


if __name__ == "__main__":
    main()
