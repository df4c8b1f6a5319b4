import compileall
from pathlib import Path


def pytest_sessionstart(session):
    """Where Python is told to write no bytecode, each process that a test starts would compile the whole package."""
    if not hasattr(session.config, "workerinput"):
        compileall.compile_dir(Path(__file__).parents[1] / "onnxkit", quiet=2)
