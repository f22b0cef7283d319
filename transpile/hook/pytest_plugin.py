"""`pytest --transpile=PACKAGE`. pytest always loads this, so it imports the hook on demand."""

from __future__ import annotations

import sys

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("transpile")
    group.addoption(
        "--transpile",
        action="append",
        default=[],
        metavar="PACKAGE",
        help="repair graph breaks in PACKAGE as it is imported; may be repeated or comma-separated",
    )
    group.addoption(
        "--transpile-enable",
        action="append",
        default=[],
        metavar="RULE",
        help="turn on an opt-in rule in those packages; may be repeated or comma-separated",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Installs the hook this early because conftest.py often imports the code under test."""
    options = early_config.known_args_namespace
    if packages := _names(options.transpile):
        from transpile.hook.finder import Finder, Hook, checked_request

        try:
            finder = Finder(checked_request(packages, _names(options.transpile_enable)))
        except ValueError as error:
            raise pytest.UsageError(f"--transpile: {error}") from error
        if report := finder.already_imported():
            early_config.issue_config_time_warning(RuntimeWarning(report), stacklevel=2)
        early_config.add_cleanup(Hook(finder).uninstall)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    """A misspelt name shows only now, since pytest extends `sys.path` as it collects."""
    config = terminalreporter.config
    if config.pluginmanager.has_plugin("dsession"):  # With xdist, the workers do the importing.
        return
    for name in _names(config.known_args_namespace.transpile):
        if name not in sys.modules:
            terminalreporter.line(f"--transpile: {name} was never imported", yellow=True)


def _names(values: list[str]) -> list[str]:
    return [name.strip() for value in values for name in value.split(",")]
