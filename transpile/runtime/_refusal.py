"""How the trace-time code declines a site."""


class Refusal(Exception):
    """The site must keep its graph break. The message says why."""


class LastingRefusal(Refusal):
    """Holds for the site from now on.

    After a break, Dynamo compiles the site's function without its caller, and the cause may lie in
    that caller.
    """


class FrameRefusal(LastingRefusal):
    """A break is not safe either, so the frame must run uncompiled."""


class ExportRefusal(RuntimeError):
    """A refusal while export records, where there is no graph to break."""

    def __init__(self, file: str, line: int, reason: str, advice: str = "") -> None:
        remedy = f"\nWhat to do: {advice}." if advice else ""
        super().__init__(f"{file}:{line} cannot be exported: {reason}{remedy}")
        self.file, self.line, self.reason, self.advice = file, line, reason, advice
