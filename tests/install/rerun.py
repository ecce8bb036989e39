"""Runs pytest with a part of another install in place of this one's. Other arguments go to pytest."""

import argparse
import importlib.util
import sys

import pytest

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--python", default=sys.executable, help="what the tests start commands and servers with")
    parser.add_argument("--extension", help="the native module that they import")
    options, arguments = parser.parse_known_args()
    sys.executable = options.python
    if options.extension:
        spec = importlib.util.spec_from_file_location("tokenloom._native", options.extension)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
        from tokenloom import _native

        assert _native.__file__ == options.extension
    plugins = ["--disable-plugin-autoload", "-p", "pytest_timeout"]  # an older library may lack the newer one's plugin
    sys.exit(pytest.main(["-q", "--tb=short", *plugins, *arguments]))
