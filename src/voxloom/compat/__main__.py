"""Run an unedited program on the drop-ins: python -m voxloom.compat NAMES SCRIPT [ARGUMENT ...]

NAMES is "all", or names joined by commas, such as "spconv,torch_scatter". Whatever follows goes to Python, so
`-m MODULE` and `-c CODE` work too.
"""

import os
import subprocess
import sys

from voxloom.compat import install


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    try:
        install(sys.argv[1])
    except ValueError as error:
        sys.exit(str(error))
    command = [sys.executable, *sys.argv[2:]]
    if sys.platform == "win32":  # whose `exec` splits arguments at spaces, and returns to the shell at once
        sys.exit(subprocess.call(command))
    os.execv(sys.executable, command)


if __name__ == "__main__":
    main()
