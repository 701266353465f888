"""Looks up a plugin's seams in the source of an engine's release, without importing it."""

import ast
from functools import cache

import pytest

from tests.support.rigs import RIGS

SOURCES = RIGS / "sources"


def missing_in(release, seams):
    """Why each seam that `release`, such as "vllm-0.30.0", lacks cannot be used there."""
    if not (SOURCES / release).is_dir():
        pytest.skip(f"missing: the source of {release}; get it with tests/rigs/sources {SOURCES}")
    faults = ([_fault(SOURCES / release, place, seam) for place in seam.places] for seam in seams)
    return [" and ".join(reasons) for reasons in faults if all(reasons)]


def _fault(root, place, seam):
    module, _, path = place.partition(":")
    first, *rest = path.split(".")
    found = _global(root, module, first)
    for name in rest:
        found = found and _member(root, *found, name)
    if not found:
        return f"no {place}"
    function = found[1]
    if isinstance(function, ast.ClassDef):
        function = (_member(root, *found, "__init__") or (None, None))[1]
    taken = (
        {each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)}
        if hasattr(function, "args")
        else None
    )
    lacking = [name for name in seam.takes if not (_member(root, *found, name) if taken is None else name in taken)]
    lacking += [name for name in seam.fields if not _member(root, *found, name)]
    return f"{place} lacks {', '.join(lacking)}" if lacking else ""


@cache
def _parsed(root, module):
    path = root.joinpath(*module.split("."))
    file = next(filter(lambda each: each.is_file(), (path.with_suffix(".py"), path / "__init__.py")), None)
    return file and (ast.parse(file.read_text()), module if file.name == "__init__.py" else module.rpartition(".")[0])


def _statements(node):
    """Those of a module or a class, also under `if`, `try` and `with`."""
    for child in ast.iter_child_nodes(node):
        yield child
        if isinstance(child, ast.If | ast.Try | ast.With | ast.ExceptHandler):
            yield from _statements(child)


def _defines(node, name):
    targets = getattr(node, "targets", [getattr(node, "target", None)])
    return getattr(node, "name", None) == name or any(getattr(target, "id", None) == name for target in targets)


def _global(root, module, name):
    """The module that defines the name, and its definition. Imports within the package are followed."""
    tree, package = _parsed(root, module) or (None, None)
    for node in _statements(tree) if tree else ():
        if _defines(node, name):
            return module, node
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            if (alias.asname or alias.name) == name:
                base = package.rsplit(".", node.level - 1)[0] if node.level else None
                source = ".".join(filter(None, (base, node.module)))
                if source != module and (found := _global(root, source, alias.name)):
                    return found
    return None


def _member(root, module, kind, name):
    """A class's attribute, one that its methods set on `self`, or one of its bases'."""
    if not isinstance(kind, ast.ClassDef):
        return None
    stored = (
        node
        for node in ast.walk(kind)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node) == f"self.{name}"
    )
    if node := next((node for node in _statements(kind) if _defines(node, name)), None) or next(stored, None):
        return module, node
    bases = (_global(root, module, ast.unparse(base).partition("[")[0]) for base in kind.bases)
    return next(filter(None, (_member(root, *base, name) for base in bases if base)), None)
