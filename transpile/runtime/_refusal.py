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
    """A refusal under non-strict export, where there is no graph to break."""

    def __init__(self, file: str, line: int, reason: str) -> None:
        super().__init__(f"{file}:{line} cannot be exported: {reason}")
        self.file, self.line, self.reason = file, line, reason
