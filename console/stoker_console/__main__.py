"""The `stoker` command's entry point."""

import gc
import signal

_OBJECTS_BETWEEN_COLLECTIONS = 20_000  # at the default of 700, one status of a large fleet sets off dozens


def main() -> None:
    # Importing takes a moment, and a signal in it would be a traceback. It waits until the command is ready for it.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    from stoker_console.cli import run

    run()


if __name__ == "__main__":
    main()
