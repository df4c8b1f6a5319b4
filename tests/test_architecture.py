import ast
import subprocess
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path

import onnx
import onnxruntime
import pytest
from models import parse

import onnxkit

PACKAGE = Path(onnxkit.__file__).parent
LAYERS = [
    *(
        "errors",
        "terminal",
        "pairs",
        "graph",
        "io",
        "engines",
        "shapes",
        "targets",
        "rewrite",
        "analysis",
        "rules",
        "data",
    ),
    "metrics",
    *(
        "verify",
        "workloads",
        "diagnosis",
        "report",
        "passes",
        "compress",
        "pipeline",
        "interop",
        "edits",
        "options",
        "api",
        "testing",
        "cli",
    ),
]


@cache
def syntax_nodes(path):
    """The kinds that these tests look at."""
    nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
    return [
        node for node in nodes if isinstance(node, (ast.ImportFrom, ast.Import, ast.ClassDef, ast.Call, ast.Constant))
    ]


@pytest.fixture(scope="module", autouse=True)
def forgetting_the_trees():
    yield
    syntax_nodes.cache_clear()


def imported_layers(path):
    for node in syntax_nodes(path):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("onnxkit."):
            yield node.module.split(".")[1]


def test_imports_point_one_way():
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if not layer.startswith("__"):
            upward = [name for name in imported_layers(path) if LAYERS.index(name) > LAYERS.index(layer)]
            assert not upward, f"{path} imports {upward}"


def test_no_class_name_is_defined_twice():
    """A leading underscore does not make it another name."""
    homes = defaultdict(list)
    for path in PACKAGE.rglob("*.py"):
        for node in syntax_nodes(path):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(path.relative_to(PACKAGE).as_posix())
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def loaded_modules(code):
    script = f"import sys\ntry:\n    {code}\nfinally:\n    print(*sys.modules)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
        .stdout.splitlines()[-1]
        .split()
    )


def test_help_imports_no_heavy_package():
    assert not {"onnx", "numpy"} & loaded_modules("import onnxkit.cli; onnxkit.cli.main(['slim', '--help'])")


def test_the_library_imports_optional_packages_only_when_they_are_used():
    loaded = loaded_modules("import onnxkit; [getattr(onnxkit, name) for name in onnxkit.__all__]")
    assert not {"onnxruntime", "torch", "onnx_graphsurgeon"} & loaded


def test_slimming_without_verification_imports_no_runtime_and_no_other_feature(tmp_path):
    onnx.save(parse("g (float[2] x) => (float[2] y) { i = Identity(x) y = Neg(i) }"), path := tmp_path / "m.onnx")
    loaded = loaded_modules(f"import onnxkit.cli; assert not onnxkit.cli.main(['slim', {str(path)!r}, '--no-verify'])")
    assert not {"onnxruntime", "onnxkit.passes.genai", "onnxkit.compress.half", "onnxkit.passes.tuning"} & loaded


def test_the_release_of_onnxruntime_is_known_without_importing_it():
    check = f"assert onnxruntime_version() == {onnxruntime.__version__!r}"
    assert "onnxruntime" not in loaded_modules(f"from onnxkit.engines.providers import onnxruntime_version; {check}")


def test_the_command_leaves_sympy_unloaded_until_onnx_ir_needs_it():
    start = "import onnxkit.cli; onnxkit.cli.main(['rules']); assert 'sympy.core' not in sys.modules"
    assert "sympy.core" in loaded_modules(
        f"{start}; import onnx_ir; assert (onnx_ir.SymbolicDim('n') + 1).value == 'n + 1'"
    )


def files_that(is_match):
    """The package's files that hold a syntax node of which this is true."""
    return {
        path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.py") if any(map(is_match, syntax_nodes(path)))
    }


def test_only_decide_makes_a_status():
    def makes_a_status(node):
        if not isinstance(node, ast.Call):
            return False
        is_constructor = "Verification" in (getattr(node.func, "id", None), getattr(node.func, "attr", None))
        return is_constructor or any(keyword.arg == "status" for keyword in node.keywords)

    def names_a_status(node):
        return isinstance(node, ast.Constant) and node.value == "skipped"  # the checker, too, passes and fails

    assert files_that(makes_a_status) == {"verify/verdict.py"}
    assert {name for name in files_that(names_a_status) if not name.startswith("report/")} == {"verify/verdict.py"}


def test_only_the_runner_stages_and_publishes_a_result():
    def imports_a_writer(node):
        is_from_io = isinstance(node, ast.ImportFrom) and (node.module or "").startswith("onnxkit.io")
        writers = {"save", "staged", "staged_folder", "publish", "FolderCopy", "Draft"}
        return is_from_io and any(alias.name in writers for alias in node.names)

    outside_io = {name for name in files_that(imports_a_writer) if not name.startswith("io/")}
    others = {"__init__.py", "engines/providers.py"}  # one offers `save` to users, and one writes a scratch copy
    assert outside_io - others == {"pipeline/destinations.py"}
