"""The `tokenloom` command. It imports little before `main` has taken charge of Ctrl-C."""

import signal
import sys


def main() -> None:
    """While there is nothing to tidy, before and after the command, Ctrl-C simply ends the process."""
    working = signal.getsignal(signal.SIGINT)
    idle = signal.SIG_DFL if working is signal.default_int_handler else working
    signal.signal(signal.SIGINT, idle)
    from tokenloom.cli.group import run

    try:
        signal.signal(signal.SIGINT, working)
        try:
            status = run()
        finally:
            signal.signal(signal.SIGINT, idle)
    except KeyboardInterrupt:
        status = 130
    sys.exit(status)
