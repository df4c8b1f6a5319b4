"""The engines that can be asked for by name. To add one, write its class and list it here."""

from __future__ import annotations

from onnxkit.engines.command import PLACEHOLDER, CommandEngine
from onnxkit.engines.engine import Engine, PackagedEngine
from onnxkit.engines.isolated import DEADLINE, IsolatedEngine
from onnxkit.engines.plugins import Qnn, WebGpu
from onnxkit.engines.standalone import OpenCv, OpenVino, TensorRt, Tract
from onnxkit.errors import OptionError, require_extra, unknown_name

ENGINES: dict[str, PackagedEngine] = {
    engine.name: engine for engine in (WebGpu(), Qnn(), TensorRt(), OpenVino(), OpenCv(), Tract())
}


def installed_engine(name: str) -> PackagedEngine:
    if name not in ENGINES:
        raise unknown_name("engine", name, ENGINES)
    require_extra(name, f"the engine {name}", ENGINES[name].module)
    return ENGINES[name]


def engine_for(given: str | Engine, deadline: float = DEADLINE) -> Engine:
    """The engine that a name, a command line or an instance stands for."""
    if isinstance(given, Engine):
        return given
    if not isinstance(given, str):
        raise OptionError(f"an engine is a name, a command, or an instance of onnxkit.Engine, not {given!r}")
    if PLACEHOLDER in given or len(given.split()) > 1:
        return CommandEngine(given, deadline)
    return IsolatedEngine(installed_engine(given), deadline)
