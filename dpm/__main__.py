"""The ``dpm`` command."""

import gc
import sys


def main() -> None:
    gc.disable()  # while it loads, which leaves no garbage
    try:
        from dpm._cli import main

        main.main()
    except ImportError as error:
        sys.exit(
            f"dpm: a package that dpm needs did not load: {error}\n"
            f"`{sys.executable} -m pip check` lists any that are missing."
        )


if __name__ == "__main__":
    main()
