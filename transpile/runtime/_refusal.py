"""How the trace-time code declines a site."""


class Refusal(Exception):
    """The site must keep its graph break. The message says why."""
