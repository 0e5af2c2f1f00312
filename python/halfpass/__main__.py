"""The `halfpass` command."""

import signal
import sys

from ._native import command_line


def main() -> None:
    # Python's own handler would only note a Ctrl-C, and nothing would look at that note.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(command_line(["halfpass", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
