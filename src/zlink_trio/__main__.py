import sys

from zlink_trio.cli import main

if __name__ == "__main__":
    sys.exit(main())
