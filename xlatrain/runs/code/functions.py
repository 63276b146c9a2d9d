"""One function in a normal form, which holds what it computes and not how it is written.

The form leaves out comments, annotations, the names of variables, and statements that only print
or check. It is made from the source, so it is alike in every Python. A function whose source is
gone, or has changed since it was loaded, is known by its instructions instead.
"""

import __future__

import ast
import copy
import dis
import hashlib
import linecache
import sys
import warnings
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

from xlatrain.origins import names_in

_Function = ast.FunctionDef | ast.Lambda
_PRINTERS = {"print", "master_print", "pprint", "debug", "info", "warn", "warning", "error"}
_MUTATORS = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "clear"}
_NOT_COMPUTED = {"ctx", "annotation", "returns", "type_comment", "type_params", "kind"}
# The fields in which a node names a variable.
_VARIABLES = {
    ast.Name: "id",
    ast.arg: "arg",
    ast.FunctionDef: "name",
    ast.ExceptHandler: "name",
    ast.alias: "asname",
}
_REPEATING = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
# These depend on a function's layout, and on the file around it.
_LAYOUT = ("NOP", "PUSH_NULL", "EXTENDED_ARG")


class Outer(NamedTuple):
    """A global or a closure's variable, and the attributes or keys taken of it: `cfg.alpha`."""

    name: str
    parts: tuple[Any, ...] = ()


class Imported(NamedTuple):
    """What a function imports for itself."""

    module: str
    attribute: str | None


@dataclass
class Usage:
    """The attributes, keys and outer variables that some code names."""

    named: set[str] = field(default_factory=set)
    # Those that it assigns or adds to. They hold state, and no setting.
    written: set[str] = field(default_factory=set)
    # The mappings of which it takes every item.
    iterated: set[str] = field(default_factory=set)


@dataclass
class Form:
    """A function's digest, and what fills the gaps that the digest leaves for values."""

    digest: str
    # Numbers and text, `Outer` and `Imported`, in the order of their use.
    operands: list[Any]
    usage: Usage


def normal_form(code: CodeType) -> tuple[Form | None, Form]:
    """Its form by its source, if that is at hand, and by its instructions."""
    outer = dict.fromkeys([*_globals_in(code), *code.co_freevars])
    outer.pop("__class__", None)
    constants = (i.argval for each in _nested(code) for i in dis.get_instructions(each))
    usage = Usage(names_in(code) | {value for value in constants if isinstance(value, str)})
    for each in _nested(code):
        stores = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
        usage.written |= {i.argval for i in dis.get_instructions(each) if i.opname in stores}
    version = f"Python {sys.version_info[:2]}"
    compiled = Form(f"{version}#{digest(_instructions(code))}", list(map(Outer, outer)), usage)
    if (node := _source_of(code)) is None:
        return None, compiled
    body: Any = [ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body
    body = _WithoutPrinting().visit(ast.Module(copy.deepcopy(body), [])).body
    _number_assignments(body, set(outer))
    arguments = copy.copy(node.args)
    arguments.defaults, arguments.kw_defaults = [], []  # The function holds their values.
    writer = _Writer(set(outer))
    written = writer.write([arguments, _inlined(body)])
    return Form(f"#{digest(written)}", writer.operands, _usage(body, set(outer))), compiled


def digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for child in _children(code):
        yield from _nested(child)


def _globals_in(code: CodeType) -> list[str]:
    instructions = (i for each in _nested(code) for i in dis.get_instructions(each))
    return [i.argval for i in instructions if i.opname.endswith("_GLOBAL")]


def _instructions(code: CodeType) -> list[Any]:
    """Without line numbers and the names of local variables. A jump gives its target's place."""
    kept = [i for i in dis.get_instructions(code) if i.opname not in _LAYOUT]
    found = []
    for each in kept:
        value = each.argval
        if each.opcode in dis.hasjrel:
            value = bisect_left(kept, each.argval, key=lambda other: other.offset)
        elif each.opcode in dis.haslocal or each.opcode in dis.hasfree:
            value = each.arg
        elif isinstance(value, CodeType):
            value = _instructions(value)
        elif isinstance(value, frozenset):
            value = sorted(map(repr, value))
        found.append((each.opname.replace("LOAD_METHOD", "LOAD_ATTR"), repr(value)))
    return found


def _source_of(code: CodeType) -> _Function | None:
    """The definition in its file or cell that compiles to this very code."""
    wanted = _instructions(code)
    flags = code.co_flags & __future__.annotations.compiler_flag
    nodes = _definitions("".join(linecache.getlines(code.co_filename)))
    for node in sorted(nodes, key=lambda node: abs(node.lineno - code.co_firstlineno)):
        if getattr(node, "name", "<lambda>") != code.co_name:
            continue
        # Inside a function that has its closure's variables.
        module: Any = ast.parse(f"def outer({', '.join(code.co_freevars)}): pass")
        statement = ast.Expr(node) if isinstance(node, ast.Lambda) else node
        if code.co_name not in code.co_freevars and isinstance(node, ast.FunctionDef):
            module.body[0].body.append(ast.Global([code.co_name]))
        module.body[0].body.append(statement)
        with suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
            compiled = compile(ast.fix_missing_locations(module), "", "exec", flags, True)
            if wanted in map(_instructions, _children(next(_children(compiled)))):
                return node
    return None


def _children(code: CodeType) -> Iterator[CodeType]:
    return (constant for constant in code.co_consts if isinstance(constant, CodeType))


@cache
def _definitions(source: str) -> list[_Function]:
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, _Function)]
    return []


class _WithoutPrinting(ast.NodeTransformer):
    """Removes the statements that compute nothing: docstrings, printing, logging and checks."""

    def visit(self, node: ast.AST) -> Any:
        match self.generic_visit(node):
            case ast.Pass() | ast.Assert() | ast.Expr(ast.Constant()) | ast.AnnAssign(value=None):
                return None
            case ast.Expr(ast.Call(function)) if _last_name(function) in _PRINTERS:
                return None
            case ast.If(body=[] | [ast.Raise()], orelse=[]):
                return None
            case ast.AnnAssign(target, _, value) if value:
                return ast.Assign([target], value)
            case ast.Raise():
                return ast.Raise(None, None)
        return node


def _last_name(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _variables(node: ast.AST) -> list[ast.Name]:
    return [each for each in ast.walk(node) if isinstance(each, ast.Name)]


def _number_assignments(body: list[ast.stmt], outer: set[str]) -> None:
    """Give each assignment outside a branch a variable of its own: `x = f(x)` is `h = f(x)`."""
    current: dict[str, str] = {}
    for number, statement in enumerate(body):
        targets = statement.targets if isinstance(statement, ast.Assign) else []
        assigned = [v for t in targets for v in _variables(t) if isinstance(v.ctx, ast.Store)]
        for variable in _variables(statement):
            if variable not in assigned:
                variable.id = current.get(variable.id, variable.id)
        for variable in (v for v in assigned if v.id not in outer):
            current[variable.id] = variable.id = f"{variable.id}#{number}"


def _inlined(body: list[ast.stmt]) -> list[ast.stmt]:
    """Put a value that only the next statement reads in its variable's place."""
    counts = Counter(variable.id for statement in body for variable in _variables(statement))
    kept: list[ast.stmt] = []
    for statement in body:
        is_simple = isinstance(statement, ast.Assign | ast.AugAssign | ast.Return | ast.Expr)
        while kept and is_simple:
            match kept[-1]:
                case ast.Assign([ast.Name(name)], value) if "#" in name and counts[name] == 2:
                    (replacing := _Replacing(name, value)).visit(statement)
                    if replacing.is_done:
                        kept.pop()
                        continue
            break
        kept.append(statement)
    return kept


class _Replacing(ast.NodeTransformer):
    def __init__(self, name: str, value: ast.expr) -> None:
        self._name, self._value, self.is_done = name, value, False

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Name) and node.id == self._name:
            self.is_done = True
            return self._value
        return node if isinstance(node, _REPEATING) else self.generic_visit(node)


class _Writer:
    """Writes nodes as nested lists, with numbers for variables and gaps for `operands`."""

    def __init__(self, outer: set[str]) -> None:
        self._outer = outer
        self._numbers: dict[str, int] = {}
        self.operands: list[Any] = []

    def write(self, node: Any, parts: tuple[Any, ...] = ()) -> Any:
        """`parts` are the attributes and keys that the nodes around it take of its value."""
        match node:
            case list():  # Some Pythons put empty text into an f-string.
                return [self.write(item) for item in node if getattr(item, "value", None) != ""]
            case ast.Name(name) if name in self._outer:
                return self._gap(Outer(name, parts))
            case ast.Constant(value):
                return self._gap(value)
            case ast.Attribute(value, name):
                return [self.write(value, (name, *parts)), name]
            case ast.Subscript(value, ast.Constant(key)):
                return [self.write(value, (key, *parts)), [key]]
            case ast.Call(ast.Attribute(value, "get"), [ast.Constant(key), *default], []):
                return [self.write(value, (key,)), [key], self.write(default)]
            case ast.Global() | ast.Nonlocal():
                return None
            case ast.Import(aliases):
                self.operands += [Imported(alias.name, None) for alias in aliases]
            case ast.ImportFrom(module, aliases, 0) if module:
                self.operands += [Imported(module, alias.name) for alias in aliases]
        if not isinstance(node, ast.AST):
            return node
        fields: dict[str, Any] = {name: getattr(node, name, None) for name in node._fields}
        if isinstance(node, ast.alias):
            fields["asname"] = node.asname or node.name.partition(".")[0]
        if fields.get(key := _VARIABLES.get(type(node), "")):
            fields[key] = self._numbers.setdefault(fields[key], len(self._numbers))
        kept = (name for name in fields.keys() - _NOT_COMPUTED if fields[name] not in (None, []))
        return [type(node).__name__, *((name, self.write(fields[name])) for name in sorted(kept))]

    def _gap(self, operand: Any) -> str:
        self.operands.append(operand)
        return "_"


def _usage(body: list[ast.stmt], outer: set[str]) -> Usage:
    def holder(node: ast.AST) -> set[str]:
        while isinstance(node, ast.Subscript):
            node = node.value
        return {node.attr} if isinstance(node, ast.Attribute) else {_last_name(node)} & outer

    usage, moved = Usage(), []
    for node in ast.walk(ast.Module(body, [])):
        if isinstance(getattr(node, "ctx", None), ast.Store) and node not in moved:
            usage.written |= holder(node)
        match node:
            case ast.Assign([target], ast.Call(ast.Attribute(value, "to" | "type_as" | "float"))):
                # `self.weights = self.weights.to(device)` keeps a setting.
                moved += [target] if holder(target) == holder(value) else []
            case ast.Attribute(_, name) | ast.Constant(str(name)):
                usage.named.add(name)
            case ast.Expr(ast.Call(ast.Attribute(value, method))):
                if method in _MUTATORS or method.endswith("_"):
                    usage.written |= holder(value)
            case ast.Call(ast.Attribute(value, "items" | "values")) | ast.keyword(None, value):
                usage.iterated |= holder(value)
    return usage
