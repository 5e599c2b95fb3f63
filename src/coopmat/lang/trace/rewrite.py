"""Rewrites a function's control flow into calls on an `Activation`, which decides what runs when.

    if test:            if _coopmat.begin_if(test, ("x",)):
        x = 1               x = 1
                        if _coopmat.end_then(): x, = _coopmat.values
                        _coopmat.begin_else()
                        if _coopmat.end_if(): x, = _coopmat.values

`break`, `continue` and `return` become calls too, and what follows them runs only `if _coopmat.alive`.
`match` first becomes a chain of `if`s. Nested functions are left alone; they are rewritten if and when they are called.
"""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Iterable, Iterator

from coopmat.errors import CompileError, Location
from coopmat.lang.context import is_users
from coopmat.lang.trace.source import Definition

ACTIVATION = "_coopmat"
FACTORY = "_coopmat_activation"

# These run a generator to its end, so its pace tells what it will cost.
_EXHAUSTIVE = ("sum", "min", "max", "list", "tuple")
# Under these a running total soon outgrows a narrow type.
_GROWING = (ast.Add, ast.Sub, ast.Mult, ast.LShift)
_UNSUPPORTED = {ast.Try: "try", ast.TryStar: "try", ast.Global: "global", ast.Nonlocal: "nonlocal"}


def rewrite(node: Definition, file: str) -> ast.FunctionDef:
    statements: list[ast.stmt]
    statements = [ast.copy_location(ast.Return(node.body), node.body)] if isinstance(node, ast.Lambda) else node.body
    early = statements[:-1] if isinstance(statements[-1], ast.Return) else statements
    first = next((each.arg for each in (*node.args.posonlyargs, *node.args.args)), None)
    rewriter = _Rewriter(file, first, returns_early=_contains(early, ast.Return))
    body = [_at(node, ast.Assign([_name(ACTIVATION, ast.Store())], ast.Call(_name(FACTORY), [], [])))]
    if rewriter.returns_early:
        body += [_at(node, ast.Expr(_call("begin_function")))]
    last = statements[-1]
    body += rewriter.block(statements)
    if rewriter.returns_early:
        body += [_at(last, ast.Return(_call("end_function")))]
    function = ast.parse("def function(): pass").body[0]
    assert isinstance(function, ast.FunctionDef)
    function.args, function.body = node.args, body
    return ast.copy_location(function, node)


def _name(name: str, context: ast.expr_context | None = None) -> ast.Name:
    return ast.Name(name, context or ast.Load())


def _member(name: str) -> ast.expr:
    return ast.Attribute(_name(ACTIVATION), name, ast.Load())


def _call(method: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(_member(method), list(arguments), [])


def _at(model: ast.stmt | ast.expr | ast.pattern, statement: ast.stmt) -> ast.stmt:
    """Places a new statement on the first line of `model`, which is where errors should point."""
    statement.lineno = statement.end_lineno = model.lineno
    statement.col_offset = statement.end_col_offset = model.col_offset
    return statement


def _children(node: ast.AST) -> Iterable[ast.AST]:
    """Those whose names belong to the same function as its own."""
    if isinstance(node, ast.comprehension):
        return node.iter, *node.ifs
    if isinstance(node, ast.Lambda):
        return [node.args]
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [each for each in ast.iter_child_nodes(node) if each not in node.body]
    return ast.iter_child_nodes(node)


def _within(nodes: Iterable[ast.AST], stop: tuple[type[ast.AST], ...] = ()) -> Iterator[ast.AST]:
    for node in nodes:
        yield node
        if not isinstance(node, stop):
            yield from _within(_children(node), stop)


def _contains(nodes: Iterable[ast.AST], kind: type[ast.AST]) -> bool:
    return any(isinstance(node, kind) for node in _within(nodes))


def _jumps(nodes: Iterable[ast.AST]) -> tuple[str, ...]:
    """Which of `break` and `continue` they use on the loop around them."""
    kinds = set(map(type, _within(nodes, (ast.For, ast.While))))
    return tuple(kind.__name__.lower() for kind in (ast.Break, ast.Continue) if kind in kinds)


def _assigned(nodes: Iterable[ast.AST]) -> tuple[str, ...]:
    names: dict[str, None] = {}
    for node in _within(nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names[node.id] = None
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.MatchAs | ast.MatchStar) and node.name:
            names[node.name] = None
        elif isinstance(node, ast.MatchMapping) and node.rest:
            names[node.rest] = None
        elif isinstance(node, ast.alias):
            names[node.asname or node.name.partition(".")[0]] = None
    return tuple(names)


def _constant(names: tuple[str, ...]) -> ast.expr:
    return ast.Tuple([ast.Constant(name) for name in names], ast.Load())


def _rebind_if(method: str, names: tuple[str, ...]) -> ast.stmt:
    body: list[ast.stmt] = [
        ast.Assign([ast.Tuple([_name(name, ast.Store()) for name in names], ast.Store())], _member("values"))
    ]
    for name in names:
        unbound = ast.Compare(_name(name), [ast.Is()], [_member("UNBOUND")])
        body.append(ast.If(unbound, [ast.Delete([_name(name, ast.Del())])], []))
    return ast.If(_call(method), body, [])


def _thunk(node: ast.expr) -> ast.expr:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), node)


def _pattern(node: ast.pattern) -> ast.expr:
    """An expression that builds it from the functions in `patterns`."""

    def make(function: str, *arguments: ast.expr) -> ast.expr:
        return ast.Call(ast.Attribute(_member("patterns"), function, ast.Load()), list(arguments), [])

    match node:
        case ast.MatchValue(value):
            return make("value", _thunk(value))
        case ast.MatchSingleton(constant):
            return make("singleton", ast.Constant(constant))
        case ast.MatchAs(pattern, name):
            return make("capture", ast.Constant(name), *map(_pattern, [pattern] if pattern else []))
        case ast.MatchStar(name):
            return make("capture", ast.Constant(name))
        case ast.MatchOr(patterns):
            return make("either", *map(_pattern, patterns))
        case ast.MatchSequence(patterns):
            star = next((at for at, each in enumerate(patterns) if isinstance(each, ast.MatchStar)), None)
            return make("sequence", ast.Constant(star), *map(_pattern, patterns))
        case ast.MatchMapping(keys, patterns, rest):
            return make("mapping", ast.Constant(rest), ast.Tuple(keys, ast.Load()), *map(_pattern, patterns))
    assert isinstance(node, ast.MatchClass)
    parts = map(_pattern, (*node.patterns, *node.kwd_patterns))
    return make("instance", _thunk(node.cls), _constant(tuple(node.kwd_attrs)), *parts)


def _assign(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([_name(name, ast.Store())], value)


def _forget(statements: list[ast.stmt]) -> ast.stmt:
    """Clears their temporaries. The blocks around them do not know of these, and would keep their stale values."""
    names = (name for name in _assigned(statements) if name.startswith(ACTIVATION))
    return ast.Assign([_name(name, ast.Store()) for name in names], ast.Constant(None))


def _loop_over_range(call: ast.Call) -> ast.comprehension | None:
    """The `for` in a call such as `sum(a[i] for i in range(n))`, which may have to become a run-time loop."""
    terms = call.args[0] if call.args and getattr(call.func, "id", None) in ("all", "any", "sum") else None
    if not isinstance(terms, ast.GeneratorExp) or any(isinstance(each, ast.NamedExpr) for each in ast.walk(terms)):
        return None
    first, *others = terms.generators
    is_range = isinstance(first.iter, ast.Call) and getattr(first.iter.func, "id", None) in ("range", "reversed")
    return first if is_range and not others and not first.ifs else None


def _terms(node: ast.expr) -> Iterator[ast.expr]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, _GROWING):
        yield from (*_terms(node.left), *_terms(node.right))
    else:
        yield node


def _pace(comprehension: ast.ListComp | ast.GeneratorExp) -> None:
    for each in comprehension.generators:
        each.iter = ast.copy_location(_call("paced", each.iter), each.iter)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, file: str, first_parameter: str | None, returns_early: bool) -> None:
        self.file = file
        self.first_parameter = first_parameter
        self.temporaries = (f"{ACTIVATION}_{number}" for number in itertools.count())
        self.returns_early = returns_early

    def refuse(self, node: ast.stmt | ast.expr, what: str) -> CompileError:
        return CompileError(f"{what} is not supported in a kernel", Location(self.file, node.lineno))

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        current = result
        for statement in statements:
            if type(statement) in _UNSUPPORTED:
                raise self.refuse(statement, f"`{_UNSUPPORTED[type(statement)]}`")
            may_leave = _jumps([statement]) or _contains([statement], ast.Return)
            rewritten = self.visit(statement)
            current += [_at(statement, each) for each in rewritten] if isinstance(rewritten, list) else [rewritten]
            if may_leave and statement is not statements[-1]:
                current = []
                result.append(_at(statement, ast.If(_member("alive"), current, [])))
        return result or [ast.Pass()]

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_Lambda = visit_ClassDef = visit_AsyncFunctionDef = visit_FunctionDef

    def visit_With(self, node: ast.With) -> ast.AST:
        if _jumps(node.body) or _contains(node.body, ast.Return):
            raise self.refuse(node, "leaving a `with` block early")
        node.items, node.body = [self.visit(item) for item in node.items], self.block(node.body)
        return node

    def visit_Match(self, node: ast.Match) -> list[ast.stmt]:
        subject = next(self.temporaries)
        chain: list[ast.stmt] = []
        for case in reversed(node.cases):
            chain = self.case(case, subject, chain)
        statements = [_at(node, _assign(subject, node.subject)), *chain]
        forget = _forget(statements)
        return [*self.block(statements), forget]

    def case(self, node: ast.match_case, subject: str, otherwise: list[ast.stmt]) -> list[ast.stmt]:
        outcome, taken = next(self.temporaries), next(self.temporaries)

        def bind(names: Iterable[str]) -> list[ast.stmt]:
            captures = ast.Attribute(_name(outcome), "captures", ast.Load())
            return [at(_assign(name, ast.Subscript(captures, ast.Constant(name), ast.Load()))) for name in names]

        def at(statement: ast.stmt) -> ast.stmt:
            return _at(node.pattern, statement)

        names, holds = _assigned([node.pattern]), ast.Attribute(_name(outcome), "holds", ast.Load())
        tried = at(_assign(outcome, ast.Call(_pattern(node.pattern), [_name(subject)], [])))
        if node.guard is None:
            return [tried, at(ast.If(holds, [*bind(names), *node.body], otherwise))]
        guard = at(_assign(taken, ast.UnaryOp(ast.Not(), ast.UnaryOp(ast.Not(), node.guard))))
        # The names are bound again, since they are lost where the paths with and without the guard meet.
        again = bind(name for name in names if name not in _assigned([node.guard]))
        return [
            tried,
            at(_assign(taken, ast.Constant(False))),
            at(ast.If(holds, [*bind(names), guard], [])),
            at(ast.If(_name(taken), [*again, *node.body], otherwise)),
        ]

    def visit_Assert(self, node: ast.Assert) -> list[ast.stmt]:
        message = [self.deferred(self.visit(node.msg))] if node.msg else []
        return [ast.If(_name("__debug__"), [ast.Expr(_call("assert_", self.condition(node.test), *message))], [])]

    def visit_Raise(self, node: ast.Raise) -> list[ast.stmt]:
        self.generic_visit(node)
        return [ast.Expr(_call("check_raise")), node]

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        target, value = node.targets[0], node.value
        grows = isinstance(target, ast.Name) and isinstance(value, ast.BinOp) and isinstance(value.op, _GROWING)
        own = [each for each in _terms(value) if grows and getattr(each, "id", None) == getattr(target, "id", None)]
        self.generic_visit(node)
        if own and is_users(self.file):
            node.value = _call("accumulated", own[0], node.value, ast.Constant(f"`{ast.unparse(target)}`"))
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST | list[ast.stmt]:
        name = ast.Constant(f"`{ast.unparse(node.target)}`")
        self.generic_visit(node)
        if not isinstance(node.op, _GROWING) or not is_users(self.file):
            return node
        # The target's parts are evaluated once, as Python does.
        steps, target = [], node.target
        for field in {ast.Attribute: ("value",), ast.Subscript: ("value", "slice")}.get(type(target), ()):
            steps.append(_assign(temporary := next(self.temporaries), getattr(target, field)))
            setattr(target, field, _name(temporary))
        current, before, after = copy.copy(target), next(self.temporaries), next(self.temporaries)
        current.ctx = ast.Load()
        steps += [ast.Assign([_name(before, ast.Store()), _name(after, ast.Store())], current)]
        steps += [ast.AugAssign(ast.Name(after, ast.Store()), node.op, node.value)]
        return [*steps, ast.Assign([target], _call("accumulated", _name(before), _name(after), name)), _forget(steps)]

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Store) and is_users(self.file):
            node.value = ast.copy_location(_call("stored_to", node.value), node.value)
        return node

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        node.iter = self.visit(node.iter)
        node.ifs = [ast.copy_location(_call("filter", self.condition(each)), each) for each in node.ifs]
        return node

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        names = _assigned([*node.body, *node.orelse])
        return [
            ast.If(_call("begin_if", self.condition(node.test), _constant(names)), self.block(node.body), []),
            _rebind_if("end_then", names),
            ast.If(_call("begin_else"), self.block(node.orelse), []),
            _rebind_if("end_if", names),
        ]

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        # A generator expression runs between the passes, and its `:=` assigns this function's names.
        lazy = [each for each in _within([node.iter]) if isinstance(each, ast.GeneratorExp)]
        names, targets = _assigned([node.target, *node.body, *lazy]), _assigned([node.target])
        jumps = _constant(_jumps(node.body))
        begin = _call("begin_for", self.visit(node.iter), _constant(names), _constant(targets), jumps)
        return self.loop(node, begin, names, [_at(node, ast.Assign([node.target], _member("item"))), *node.body])

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        test = _at(node, ast.If(node.test, [ast.Pass()], [_at(node, ast.Break())]))
        names = _assigned([node.test, *node.body])
        return self.loop(node, _call("begin_while", _constant(names)), names, [test, *node.body])

    def loop(
        self, node: ast.For | ast.While, begin: ast.expr, names: tuple[str, ...], body: list[ast.stmt]
    ) -> list[ast.stmt]:
        if node.orelse:
            raise self.refuse(node, "`else` on a loop")
        passes = [_rebind_if("rebinds", names), *self.block(body), _rebind_if("end_pass", names)]
        return [ast.Expr(begin), ast.While(_call("begin_pass"), passes, []), _rebind_if("end_loop", names)]

    def visit_Break(self, node: ast.Break | ast.Continue) -> list[ast.stmt]:
        return [ast.Expr(_call("jump", ast.Constant(isinstance(node, ast.Continue))))]

    visit_Continue = visit_Break

    def visit_Return(self, node: ast.Return) -> ast.AST | list[ast.stmt]:
        if not self.returns_early:
            return self.generic_visit(node)
        return [ast.Expr(_call("leave", self.visit(node.value) if node.value else ast.Constant(None)))]

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        self.generic_visit(node)
        _pace(node)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        looped = _loop_over_range(node)
        self.generic_visit(node)
        if looped is not None:
            bounds, looped.iter = looped.iter, _name(f"{ACTIVATION}_items")
            parameters = ast.arguments([], [ast.arg(f"{ACTIVATION}_items")], None, [], [], None, [])
        if getattr(node.func, "id", None) in _EXHAUSTIVE and node.args and isinstance(node.args[0], ast.GeneratorExp):
            _pace(node.args[0])
        name = getattr(node.func, "id", None)
        if name == "super" and not node.args and self.first_parameter:  # it may end up inside a lambda
            node.args = [_name("__class__"), _name(self.first_parameter)]
        prepare = "summing" if name == "sum" and is_users(self.file) else "callee"
        function, node.func = node.func, ast.copy_location(_call(prepare, node.func), node.func)
        if looped is not None:
            terms = ast.Lambda(parameters, node.args[0])
            node.func, node.args = _member("reduce"), [function, node.func, bounds, terms, *node.args[1:]]
        return node

    def condition(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters, so that `flag and count` needs no common type."""
        if isinstance(node, ast.BoolOp):
            return self.short_circuit(node, [_call("truth", self.condition(each)) for each in node.values])
        rewritten: ast.expr = self.visit(node)
        return rewritten

    def deferred(self, node: ast.expr) -> ast.expr:
        if any(isinstance(each, ast.NamedExpr) for each in ast.walk(node)):
            raise self.refuse(next(each for each in ast.walk(node) if isinstance(each, ast.NamedExpr)), "`:=` here")
        return _thunk(node)

    def short_circuit(self, node: ast.BoolOp, operands: list[ast.expr]) -> ast.expr:
        method = "both" if isinstance(node.op, ast.And) else "either"
        result = operands.pop()
        while operands:
            result = ast.copy_location(_call(method, operands.pop(), self.deferred(result)), node)
        return result

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        return self.short_circuit(node, [self.visit(each) for each in node.values])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return ast.copy_location(_call("negation", self.condition(node.operand)), node)
        return self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        arms = (self.deferred(self.visit(arm)) for arm in (node.body, node.orelse))
        return ast.copy_location(_call("choose", self.condition(node.test), *arms), node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        right = node.comparators[0]
        # Python does these well enough: a number is never compared item by item, and no run-time value is None.
        is_plain = isinstance(right, ast.Constant) and not isinstance(right.value, bool)
        if len(node.ops) == 1 and is_plain and not isinstance(node.ops[0], ast.In | ast.NotIn):
            return node
        links: list[ast.expr] = []
        for operator, operand in zip(node.ops, node.comparators, strict=True):
            links += [ast.Constant(type(operator).__name__), self.deferred(operand) if links else operand]
        return ast.copy_location(_call("compare", node.left, *links), node)
