import sys

from hf_lowbit_cli import main

if __name__ == "__main__":
    sys.exit(main())
