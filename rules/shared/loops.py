"""Loop predication: a loop that a tensor may end early runs each iteration under a flag.

In eager mode `surely` leaves the loop where the original did. A graph holds every iteration.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import cached_property

from transpile.analysis.constructs.branches import Arm, Branch
from transpile.analysis.python.optionals import binding_test
from transpile.analysis.python.side_effects import assigned_values
from transpile.analysis.python.syntax import (
    Loop,
    called_name,
    end_of,
    is_plain_read,
    may_swallow,
    names_bound,
    names_read,
    start_of,
    walk,
)
from transpile.rule import Code, Desugaring, Fix, Kind, Site, around, conditional, in_place_of
from transpile.rule.desugaring import Change

from .jumps import Flags, jumps_in, tensor_exits
from .loop_counters import Budget, Stretch, budget_of

MOST_ITERATIONS = 65
"""The runtime unrolls no more than this."""
_VIEWS = {"children", "items", "keys", "parameters", "size", "values"}
_ENDLESS = {"itertools.count", "itertools.cycle"}


def as_branch(site: Site[ast.While], closing_test: ast.expr | None) -> Branch:
    """One iteration, followed by the loop itself. Unless a test closes it, there may be none."""
    loop, facts = site.node, site.facts
    if closing_test:
        body = Arm([loop.body[:-1]], closing_test)
        live = facts.liveness.after[loop] | body.needs([])
        return Branch(facts, loop, loop.test, body, body, live=live)
    return Branch(facts, loop, loop.test, Arm([loop.body]), Arm(), live=facts.liveness.before[loop])


def cannot_be_carried(branch: Branch) -> list[str]:
    """The variables that `torch.while_loop` cannot pass from one iteration to the next."""
    kinds, no_tensors = branch.facts.kinds, (Kind.STATIC, Kind.SCALAR)
    return branch.nonlocals + [n for n in branch.outputs if kinds.of_variable(n) in no_tensors]


def stores_attributes(arm: Arm) -> bool:
    return any("." in path for path, _ in assigned_values(arm.nodes))


class LoopPlan:
    def __init__(self, site: Site[ast.For] | Site[ast.While]) -> None:
        self._site, self._loop, self._facts = site, site.node, site.facts
        body = self._loop.body
        self._exits = tensor_exits(site, body)
        start = next((i for i, s in enumerate(body) if tensor_exits(site, [s])), len(body))
        self._tail = body[start:]
        has_test = isinstance(self._loop, ast.While) and site.depends_on_tensor(self._loop.test)
        self._stops = has_test or not all(isinstance(j, ast.Continue) for j in jumps_in(self._tail))
        self._jumps = jumps_in(body if self._stops else self._tail)
        self._returns = [jump for jump in self._jumps if isinstance(jump, ast.Return)]
        has_break = any(isinstance(jump, ast.Break) for jump in self._jumps)
        self._flags = Flags(site, has_test or has_break or len(self._returns) > 1)

    @cached_property
    def _budget(self) -> Budget | None:
        is_while = isinstance(self._loop, ast.While)
        return budget_of(self._site) if is_while and self._stops else None  # type: ignore[arg-type]

    @cached_property
    def _parts(self) -> list[Stretch | ast.stmt]:
        return self._budget.parts if self._budget else [Stretch([self._loop.body])]

    # What stands in the way

    def obstacle(self) -> str | None:
        if reason := next(filter(None, map(self._jump_obstacle, self._jumps)), None):
            return reason
        if isinstance(self._loop, ast.While):
            return self._while_obstacle(self._loop)
        if not self._stops:
            return None
        maker = self._site.resolve(getattr(self._loop.iter, "func", self._loop.iter))
        if maker in _ENDLESS or (self._iterations or 0) > MOST_ITERATIONS:
            return f"a graph would have to unroll more than {MOST_ITERATIONS} iterations"
        is_computed = any(r.value and not is_plain_read(r.value) for r in self._returns)
        if is_computed and any(map(self._may_make_generator, walk(self._loop.iter))):
            return "the iterator would be closed before the result is computed"
        return None

    def _may_make_generator(self, node: ast.AST) -> bool:
        if not isinstance(node, ast.Call) or self._site.resolve(node.func).isidentifier():
            return False
        return not (called_name(node) in _VIEWS or self._site.is_tensor(node))

    def _jump_obstacle(self, jump: ast.stmt) -> str | None:
        keyword = type(jump).__name__.lower()
        for node in self._facts.scope.ancestors(jump):
            if node is self._loop:
                break
            is_switch = isinstance(node, ast.With) and not may_swallow(node)
            if not (isinstance(node, ast.If) or (is_switch and keyword != "return")):
                return f"`{keyword}` stands in a `try`, a `with`, a `match` or an inner loop"
        return None

    def _while_obstacle(self, loop: ast.While) -> str | None:
        if not self._stops:
            changed = names_read(loop.test).intersection(Arm([self._tail]).assigned)
            return f"a tensor decides whether `{min(changed)}` changes" if changed else None
        if not (budget := self._budget):
            return "no Python counter bounds the loop"
        if budget.conditions and loop.orelse:
            return "the loop has both a test on a tensor and an `else`"
        last = self._parts[-1]
        free = jumps_in(last.statements) if isinstance(last, Stretch) and not last.bounds else []
        if any(isinstance(jump, ast.Continue) and jump not in free for jump in self._jumps):
            return f"`continue` may skip the update or the test of `{budget.counter}`"
        return None

    @cached_property
    def _iterations(self) -> int | None:
        """The length of a `range` of literals."""
        match getattr(self._loop, "iter", None):
            case ast.Call(callee, args, []) if self._site.resolve(callee) == "range":
                try:
                    return len(range(*map(ast.literal_eval, args)))
                except (ValueError, TypeError, OverflowError):
                    pass
        return None

    # The changes

    def desugaring(self) -> Desugaring:
        tests = [node.test for node in self._exits]
        if not self._stops:
            changes = [*self._defaults(), *self._flags.changes(self._tail)]
            return Desugaring(changes=changes, tests=tests)
        changes = [*self._defaults(), self._surroundings(), self._body(), *self._header()]
        if orelse := self._loop.orelse:
            changes.append(in_place_of(orelse, conditional(f"not {self._flags.stop}", [orelse])))
        for part in self._parts:
            changes += self._flags.changes(part.statements) if isinstance(part, Stretch) else []
        return Desugaring(changes=changes, tests=tests)

    def _defaults(self) -> Iterator[Change]:
        """An arm cannot close over an unbound variable, even one that it will not read."""
        scope, bound = self._facts.scope, self._facts.bindings.before[self._loop.body[0]]
        for name in sorted((Arm([self._loop.body]).needs([]) & scope.locals) - bound):
            if (test := binding_test(name, scope)) and end_of(test) < start_of(self._loop):
                yield around(test, [f"{name} = None"])

    def _surroundings(self) -> Change:
        flags = [self._flags.stop, *map(self._flags.returned, self._returns)]
        unset = self._unseen + self._unbound_if_never_run
        before = [" = ".join([*unset, "None"])] if unset else []
        before += [f"{flag} = False" for flag in dict.fromkeys([*flags, self._ran]) if flag]
        after: list[Code | str] = []
        if self._ran:
            names = ", ".join(self._unbound_if_never_run)
            after.append(conditional(f"not {self._ran}", [f"del {names}"]))
        if self._budget and self._count:
            before.append(f"{self._count} = {self._budget.counter}")
            after.append(f"{self._budget.counter} = {self._count}")
        for statement in self._returns:
            code = Code("return {value}", value=statement.value) if statement.value else "return"
            after.append(conditional(self._flags.returned(statement), [code]))
        return around(self._loop, before, after)

    def _body(self) -> Change:
        stop, runtime = self._flags.stop, self._site.runtime
        code: list[Code | list[ast.stmt] | str] = [f"{self._ran} = True"] if self._ran else []
        conditions = self._budget.conditions if self._budget else []
        for part in self._parts:
            if not isinstance(part, Stretch):
                code.append([part])
                if self._budget and self._count and part is self._budget.update:
                    arms = f"lambda: {self._count}, lambda: {self._budget.counter}"
                    code.append(f"{self._count} = {runtime}.where({stop}, {arms})")
                continue
            test = Code.join(" and ", [f"not {stop}", *conditions])
            body: list[list[ast.stmt] | str] = [self._item_assignment, *part.runs]
            code.append(conditional(test, body, [f"{stop} = True"] if conditions else []))
            if conditions or jumps_in(part.statements):
                leave = Code.join(" or ", [f"{runtime}.surely({stop})", *part.bounds])
                code.append(conditional(leave, ["break"]))
            conditions = []
        return in_place_of(self._loop.body, Code.join("\n", code))

    def _header(self) -> Iterator[Change]:
        if isinstance(self._loop, ast.For) and self._item:
            yield self._loop.target, Fix(Code(self._item))
        if isinstance(self._loop, ast.While) and self._budget and self._budget.conditions:
            header = self._budget.header
            yield self._loop.test, Fix(Code.join(" and ", header) if header else Code("True"))

    # The variables. A graph goes on past the stop, so what is read later must stay as it was then.

    @cached_property
    def _read_later(self) -> set[str]:
        scope = self._facts.scope
        values = filter(None, (statement.value for statement in self._returns))
        seen = scope.shared | scope.captured_at(self._loop) | names_read(values)
        return seen | self._facts.liveness.after[self._loop]

    @cached_property
    def _item(self) -> str:
        """A new loop variable, if the old one outlives the loop."""
        target = getattr(self._loop, "target", None)
        if not target or not self._stops:
            return ""
        is_seen = names_read(target) or self._read_later.intersection(names_bound(target))
        return self._site.fresh_name("_item") if is_seen else ""

    @property
    def _item_assignment(self) -> str:
        target = getattr(self._loop, "target", None)
        names = ast.unparse(ast.Assign([target], ast.Name(self._item), lineno=0)) if target else ""
        return names if self._item else ""

    @cached_property
    def _count(self) -> str:
        """A variable for the counter's value at the stop, if that is needed."""
        is_needed = self._budget and self._budget.counter in self._read_later
        return self._site.fresh_name("_count") if is_needed else ""

    @cached_property
    def _first_bound(self) -> list[str]:
        """The names that pass out of a `where`, and may have no value ahead of the loop."""
        loop, scope = self._loop, self._facts.scope
        target = names_bound(getattr(loop, "target", [])) if self._item else []
        needed = self._read_later | names_read(loop.orelse)
        for part in self._parts[1:]:
            needed |= Arm(part.runs).needs([]) if isinstance(part, Stretch) else set()
        needed -= self._facts.bindings.before[loop] | scope.shared | scope.captured_at(loop)
        return [
            name for name in dict.fromkeys(target + Arm([loop.body]).assigned) if name in needed
        ]

    @cached_property
    def _set_by_the_body(self) -> list[str]:
        """Those whose state ahead of the loop no code can see, once an iteration has begun."""
        loop = self._loop
        seen = self._facts.liveness.before[loop.body[0]]
        seen = seen.difference(names_bound(getattr(loop, "target", [])))
        return [name for name in self._first_bound if name not in seen]

    @cached_property
    def _unseen(self) -> list[str]:
        """Those that may as well start as None, even if there is no iteration."""
        loop = self._loop
        is_endless = isinstance(loop, ast.While) and getattr(loop.test, "value", None) is True
        if self._iterations or is_endless:
            return self._set_by_the_body
        return [name for name in self._first_bound if name not in self._facts.liveness.before[loop]]

    @cached_property
    def _unbound_if_never_run(self) -> list[str]:
        """Those that may start as None if they are deleted again when there was no iteration."""
        loop, scope = self._loop, self._facts.scope
        is_nested = any(isinstance(node, Loop) for node in scope.ancestors(loop))
        is_asked_first = self._budget and self._budget.conditions
        if is_nested or is_asked_first or scope.may_catch(loop) or jumps_in(loop.orelse):
            return []
        header = loop.test if isinstance(loop, ast.While) else loop.iter
        others = [header, *loop.orelse]
        taken = {
            *self._unseen,
            *scope.named_before(loop),
            *names_read(others),
            *names_bound(others),
        }
        return [name for name in self._set_by_the_body if name not in taken]

    @cached_property
    def _ran(self) -> str:
        return self._site.fresh_name("_ran") if self._unbound_if_never_run else ""
