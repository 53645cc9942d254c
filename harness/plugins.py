"""A plugin's code: the user's own modules that it imports, and its digest, which is part of its runs' ids.

The digest is the same on every Python version.
"""

import ast
import copy
import hashlib
import importlib.util
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path

from harness.storage import digest_of

PACKAGES = ("baselines", "harness", "paper_tables", "slurm")
# These are never part of a plugin, even if they are installed from a clone.
_LIBRARIES = {*PACKAGES, "numpy", "torch", "__main__", *sys.stdlib_module_names}
_QUOTES = ("'", '"', '"""', "'''")


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def parse_without_docstrings(source: bytes) -> ast.Module:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [statement for statement in body if not _is_docstring(statement)]
    return tree


def _strings_in(node: ast.AST) -> Iterator[str]:
    return (n.value for n in ast.walk(node) if isinstance(n, ast.Constant) and isinstance(n.value, str))


def _is_recent(character: str) -> bool:
    """Each Python version escapes the characters that are too new for it. All of them know Unicode 3.2."""
    return unicodedata.ucd_3_2_0.category(character) == "Cn"


def _spelling_varies(node: ast.AST) -> bool:
    """Whether `ast.unparse` may write this string literal differently on another Python version."""
    if not isinstance(node, ast.Constant | ast.JoinedStr):
        return False
    if any(_is_recent(character) for text in _strings_in(node) for character in text):
        return True
    # Python 3.12 changed how quotes and backslashes are written inside an f-string's braces.
    parts = node.values if isinstance(node, ast.JoinedStr) else []
    fields = "".join(_field_text(part) for part in parts if isinstance(part, ast.FormattedValue))
    return any(character in fields for character in ("'", '"', "\\"))


def _escaped(text: str) -> str:
    return "".join(
        c.encode("unicode_escape").decode() if c == "\\" or _is_recent(c) or not c.isprintable() else c
        for c in text
    )


def _field_text(field: ast.FormattedValue) -> str:
    """One replacement field of an f-string, with its braces."""
    expression = _unparse(field.value)
    if isinstance(field.value, ast.IfExp | ast.Lambda):
        expression = f"({expression})"
    space = " " if expression.startswith("{") else ""  # Two braces in a row would mean a literal brace.
    conversion = "" if field.conversion == -1 else f"!{chr(field.conversion)}"
    format_spec = f":{_literal_text(field.format_spec)}" if field.format_spec else ""
    return f"{{{space}{expression}{conversion}{format_spec}}}"


def _literal_text(node: ast.expr) -> str:
    """What stands between the quotes of an f-string."""
    if isinstance(node, ast.JoinedStr):
        return "".join(map(_literal_text, node.values))
    if isinstance(node, ast.FormattedValue):
        return _field_text(node)
    return _escaped("".join(_strings_in(node))).replace("{", "{{").replace("}", "}}")


class _FixedSpelling(ast.NodeTransformer):
    """Replaces each literal whose spelling varies by a name, which `ast.unparse` writes out as it is."""

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return ast.Name(ascii(node.value)) if _spelling_varies(node) else node

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        if not _spelling_varies(node):
            return node
        # The quotes are chosen as Python 3.11 chooses them.
        text = _literal_text(node)
        quote = next((quote for quote in _QUOTES if quote not in text), _QUOTES[-1])
        return ast.Name(f"f{quote}{text}{quote}")


def _unparse(tree: ast.AST) -> str:
    return ast.unparse(_FixedSpelling().visit(copy.deepcopy(tree)))


def code_digest(source: bytes) -> str:
    """Comments, docstrings and layout are left out, so that explaining a rule does not retrain it."""
    return digest_of(_unparse(parse_without_docstrings(source)))


def plugin_digest(source: bytes, modules: Mapping[str, bytes]) -> str:
    digests = {
        name: code_digest(content) if name.endswith(".py") else hashlib.sha256(content).hexdigest()
        for name, content in modules.items()
    }
    return digest_of([code_digest(source), digests]) if modules else code_digest(source)


def _imported_names(source: bytes, package: str) -> Iterator[str]:
    """Every name that may be a module, also in imports that run only when a function is called."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{parent}.{alias.name}" for alias in node.names)


def _own_module(name: str) -> ModuleSpec | None:
    """None for a name that is no module, and for a module of an installed library."""
    with suppress(ImportError, ValueError, AttributeError):
        if name not in _LIBRARIES and (spec := importlib.util.find_spec(name)):
            folders = spec.submodule_search_locations or ()
            place = spec.origin if spec.has_location else next(iter(folders), None)
            if place and not {"site-packages", "dist-packages"} & set(Path(place).parts):
                return spec
    return None


def own_modules(source: bytes, loaded: Iterable[str]) -> dict[str, bytes]:
    """The user's modules that a plugin imports, directly or not, by their paths below the import path.

    `loaded` names the modules that running the plugin imported, which shows those of `import_module` too.
    """
    modules, seen, names = {}, set(), [*_imported_names(source, ""), *loaded]
    while names:
        parts = names.pop().split(".")
        for depth in range(1, len(parts) + 1):
            if (spec := _own_module(".".join(parts[:depth]))) is None:
                break
            if spec.has_location and spec.name not in seen:
                seen.add(spec.name)
                file, package = Path(str(spec.origin)), spec.parent or ""
                modules[Path(*package.split("."), file.name).as_posix()] = content = file.read_bytes()
                names += _imported_names(content, package) if file.suffix == ".py" else ()
    return modules


def digest_of_plugin(source: bytes) -> str | None:
    """None if this Python cannot parse it."""
    with suppress(SyntaxError, ValueError):
        return code_digest(source)
    return None
