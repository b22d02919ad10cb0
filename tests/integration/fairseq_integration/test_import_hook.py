import subprocess
import sys
from typing import Any, Optional

import pytest
from fairseq.dataclass.utils import interpret_dc_type

import mmnmt
from tests.support import toy


def run_python(code, directory):
    return subprocess.run(
        [sys.executable, "-c", code], cwd=directory, capture_output=True, text=True, check=True
    ).stdout


def test_hook_loads_at_startup_without_heavy_imports(tmp_path):
    modules = set(run_python("import sys; print(*sys.modules)", tmp_path).split())
    assert "_mmnmt_import_hook" in modules
    assert modules.isdisjoint({"mmnmt", "fairseq", "torch", "dataclasses"})


def test_fairseq_imports_and_substitutes_are_removed(tmp_path):
    code = """
import dataclasses, sys, torch
get_names = lambda: (hasattr(torch.jit, "script"), hasattr(dataclasses, "_MISSING_TYPE"))
before = get_names()
import fairseq.models.model_utils
print(get_names() == before, "mmnmt" in sys.modules)
"""
    assert run_python(code, tmp_path).split() == ["True", "False"]


@pytest.mark.parametrize(("field_type", "expected"), [(Optional[int], int), (str | None, str), (Any, str), (int, int)])  # noqa: UP045
def test_optional_field_has_argument_type(field_type, expected):
    assert interpret_dc_type(field_type) is expected


def test_version_flag_prints_package_version():
    assert toy.run_command("mmnmt", "--version").stdout == f"mmnmt {mmnmt.__version__}\n"
