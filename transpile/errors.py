"""The error that the command line reports in one line, with no traceback."""


class UsageError(Exception):
    """A command cannot be carried out: an argument, or a file that it needs, is wrong."""
