"""`python -m fastdg.train …`, the same as `fastdg train …`."""

import sys

from fastdg.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["train", *sys.argv[1:]]))
