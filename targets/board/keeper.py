"""A script that runs the command in its arguments until its own standard input has a byte, or closes.

It imports nothing of spikerig, so it starts at once. The command inherits its open files.
"""

import subprocess
import sys


def main() -> None:
    """Start the command, wait, and kill it."""
    child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, close_fds=False)
    try:
        sys.stdin.buffer.read(1)
    finally:
        child.kill()
        child.wait()


if __name__ == "__main__":
    main()
