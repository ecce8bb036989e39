"""The `tokenloom` command. It imports little before `main` has taken charge of Ctrl-C."""

import gc
import signal
import sys


def main() -> None:
    """Runs a command and exits. Before and after it there is nothing to tidy, so Ctrl-C simply ends the process."""
    working = signal.getsignal(signal.SIGINT)
    idle = signal.SIG_DFL if working is signal.default_int_handler else working
    signal.signal(signal.SIGINT, idle)
    gc.disable()  # imports make no garbage, and searching them for some takes a tenth of their time
    from tokenloom.cli.group import import_ahead, run

    import_ahead(sys.argv[1:])
    gc.freeze()
    gc.enable()
    try:
        signal.signal(signal.SIGINT, working)
        try:
            status = run()
        finally:
            signal.signal(signal.SIGINT, idle)
    except KeyboardInterrupt:
        status = 130
    sys.exit(status)
