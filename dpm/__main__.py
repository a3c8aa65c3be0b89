"""The ``dpm`` command."""

import sys


def main() -> None:
    try:
        from dpm._cli import commands

        commands.main()
    except ImportError as error:
        sys.exit(
            f"dpm: a package that dpm needs did not load: {error}\n"
            f"`{sys.executable} -m pip check` lists any that are missing."
        )


if __name__ == "__main__":
    main()
