import sys

from gpu_callbacks.cli import main

if __name__ == "__main__":
    sys.exit(main())
