"""What the source shows of a file that is opened for both reading and writing."""

import ast
import functools

from dpm._fingerprint import sources

_WRITING_METHODS = {"write", "writelines", "seek", "truncate", "flush", "close", "fileno"}
_FORM = {"shape", "dtype", "size", "ndim", "name"}


def _ignores_content(file: sources.File, use: ast.Name) -> bool:
    """Whether that use of an open file or a memory map owes nothing to what it holds."""
    match holder := file.parents[use]:
        case ast.Attribute(_, "seek"):  # but not to the end
            return len(getattr(file.parents[holder], "args", ())) == 1
        case ast.Attribute(_, name):
            return name in _WRITING_METHODS | _FORM
        case ast.Subscript(_, _, ast.Store()):
            return not isinstance(file.parents[holder], ast.AugAssign)
        case ast.Call(ast.Attribute(_, "tofile")) | ast.Compare(_, [ast.Is() | ast.IsNot()]):
            return True
    is_bound = not isinstance(use.ctx, ast.Load) and not isinstance(holder, ast.AugAssign)
    return is_bound or isinstance(holder, ast.If)


def _uses_until_last_step(scope: ast.AST) -> list[ast.Name]:
    loops = (it for it in ast.walk(scope) if isinstance(it, ast.For))
    ends = [it.end_lineno or 0 for it in loops if ".steps(" in ast.unparse(it.iter)]
    uses = (it for it in ast.walk(scope) if isinstance(it, ast.Name))
    return [it for it in uses if it.lineno <= max(ends, default=it.lineno)]


@functools.lru_cache(maxsize=256)
def is_only_written(filename: str, line: int) -> bool:
    """Whether the steps only write to what that line opens."""
    if (file := sources.file_named(filename)) is None:
        return False
    targets = list[ast.expr]()
    for node in file.parents:
        match node:
            case ast.withitem(call, ast.expr() as target) | ast.Assign([target], call):
                targets += [target] * (call.lineno <= line <= (call.end_lineno or 0))
    for target in targets:
        if isinstance(target, ast.Subscript):
            continue
        scope = next(it for it in file.around(target) if isinstance(it, sources.Definition))
        if not isinstance(target, ast.Name) or not all(
            _ignores_content(file, it) for it in _uses_until_last_step(scope) if it.id == target.id
        ):
            return False
    return bool(targets)
