"""The `stoker` command's entry point."""

import signal

from stoker_core.garbage import collect_seldom


def main() -> None:
    # Importing takes a moment, and a signal in it would be a traceback. It waits until the command is ready for it.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    collect_seldom()
    from stoker_console.cli import run

    run()


if __name__ == "__main__":
    main()
