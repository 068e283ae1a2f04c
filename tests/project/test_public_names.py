import ast
import inspect

import pytest

import instep
from tests import ROOT

YOURS = [
    path for name in ("tasks", "models", "callbacks") for path in ROOT.glob(f"src/{name}/*.py")
]
PACKAGE = instep.__name__
ALIASES = ("Batch", "Outputs")  # an editor shows the string that follows each in the source


@pytest.mark.parametrize("name", sorted(set(instep.__all__) - set(ALIASES)))
def test_a_public_name_and_its_methods_have_docstrings(name):
    (definition,) = ast.parse(inspect.getsource(getattr(instep, name))).body
    methods = definition.body if isinstance(definition, ast.ClassDef) else []
    public = [m for m in methods if isinstance(m, ast.FunctionDef) and m.name[0] != "_"]
    assert [each.name for each in (definition, *public) if not ast.get_docstring(each)] == []


@pytest.mark.parametrize("path", YOURS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_code_that_people_copy_imports_only_public_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module == PACKAGE:
            assert {alias.name for alias in node.names} <= set(instep.__all__)
        elif isinstance(node, ast.ImportFrom):
            is_yours = node.level < 2 or (node.module or "").startswith("models.")
            assert is_yours and not (node.module or "").startswith(f"{PACKAGE}.")
        elif isinstance(node, ast.Import):
            assert not any(alias.name.startswith(f"{PACKAGE}.") for alias in node.names)
