"""A pytest plugin. With `--strict-skips`, as in CI, a test fails if it skips for a reason that is not listed here."""

import pytest

ALLOWED = (
    "needs --full",  # too slow for every commit
    "replaying is slow",  # a whole model under an emulator, which only --full would try
    "needs a GPU",
    "needs Windows",
    "there is a GPU",  # the test is of a machine without one
    "could not import 'gptqmodel'",  # it needs other versions of PyTorch and transformers than the tests' own
    "no outside test material",  # the `shared` folder is in no registry
)


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="fail on a skip that support/skips.py does not list")


def _judged(report, config):
    if config.getoption("strict_skips") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not reason.startswith(ALLOWED):
            report.outcome, report.longrepr = "failed", f"Skipped for a reason that is not allowed: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _judged((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _judged((yield), collector.config)
