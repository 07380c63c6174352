import sys

from hf_lowbit.cli import main

if __name__ == "__main__":
    sys.exit(main())
