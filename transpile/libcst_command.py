"""`transpile fix` as a command of `python -m libcst.tool codemod`."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

import libcst
from libcst.codemod import CodemodCommand, CodemodContext, SkipFile

from transpile.codemod.files.discovery import discover
from transpile.codemod.files.ruff_settings import RuffSettings
from transpile.codemod.job import Job
from transpile.codemod.torchscript.across_files import scriptable_in
from transpile.engine.registry import load_rules

__all__ = ["FixCommand"]


class FixCommand(CodemodCommand):
    """Rewrites each module under the `[tool.transpile]` settings of its project."""

    DESCRIPTION = "Repairs torch.compile graph breaks."

    @staticmethod
    def add_args(arg_parser: argparse.ArgumentParser) -> None:
        arg_parser.add_argument(
            "--plain",
            action=argparse.BooleanOptionalAction,
            help="use only torch, not transpile.runtime, on assumptions that the warnings name",
        )

    def __init__(self, context: CodemodContext, plain: bool | None = None) -> None:
        super().__init__(context)
        self._plain = plain

    def transform_module_impl(self, tree: libcst.Module) -> libcst.Module:
        path = Path(self.context.filename or "<stdin>")
        settings, source = discover([path]).files.get(path), tree.code
        if settings is None:
            raise SkipFile("transpile excludes it")
        settings.check_rules(load_rules())
        scriptable = scriptable_in(source, path) if settings.scriptable else ()
        plain = settings.plain if self._plain is None else self._plain
        job = Job.under(replace(settings, plain=plain), path, scriptable, RuffSettings())
        code, notes = job.rewrite(source)
        for note in notes:
            # The tool has no other way to show what a repair assumes, or what it costs.
            if not note.is_repair or plain or note.rule in settings.enable:
                verdict = "" if note.is_repair else "refused: "
                self.warn(f"{note.line}:{note.column} {note.rule} {verdict}{note.message}")
        return tree if code == source else libcst.parse_module(code, tree.config_for_parsing)
