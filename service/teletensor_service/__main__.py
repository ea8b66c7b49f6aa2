"""The entry point, which has to work without the server's dependencies in order to name them."""

import sys


def main() -> None:
    try:
        from .cli import app
    except ModuleNotFoundError as error:
        sys.exit(
            f"teletensor: the server needs {error.name}, which the thin client does not install. "
            'In the teletensor source folder, run: pip install ".[server]"'
        )
    app(prog_name="teletensor")


if __name__ == "__main__":
    main()
