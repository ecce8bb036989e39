"""`python -m tokenloom.evaluate`: lm-evaluation-harness's own command, with the `tokenloom` model registered."""

import importlib.util
import sys

from tokenloom.errors import TokenloomError
from tokenloom.system.terminal import note, report


def main() -> int:
    if importlib.util.find_spec("lm_eval") is None:
        note("Error: lm-evaluation-harness is not installed. Install Tokenloom with its [eval] extra")
        return 2
    from lm_eval.__main__ import cli_evaluate

    importlib.import_module("tokenloom.evaluate.harness")
    try:
        cli_evaluate()
    except TokenloomError as error:
        return report(error)
    return 0


if __name__ == "__main__":
    sys.exit(main())
