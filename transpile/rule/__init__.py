"""The rule API. A rule says what to look for and what to write; the engine does the rest."""

from transpile.analysis.annotations import Kind
from transpile.analysis.constructs.branches import Arm, Branch
from transpile.analysis.python import syntax
from transpile.observations import BreakKind
from transpile.rule import truth
from transpile.rule.code import Code, Fix
from transpile.rule.definition import Condition, MayBeTensor, Rule
from transpile.rule.desugaring import Desugaring, around, conditional, in_place_of
from transpile.rule.pattern import Pattern
from transpile.rule.site import Reason, Site
from transpile.rule.template import Template, call_with

__all__ = [
    "Arm",
    "Branch",
    "BreakKind",
    "Code",
    "Condition",
    "Desugaring",
    "Fix",
    "Kind",
    "MayBeTensor",
    "Pattern",
    "Reason",
    "Rule",
    "Site",
    "Template",
    "around",
    "call_with",
    "conditional",
    "in_place_of",
    "syntax",
    "truth",
]
