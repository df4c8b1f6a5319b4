"""Signals and races, which need a process of their own."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
from models import parse, run

import onnxkit

COMMAND = [sys.executable, "-m", "onnxkit"]
ENDLESS = """g (float x) => (float y) <bool yes = {1}, float one = {1}, float zero = {0}> {
    y = Loop("", yes, x) <body = b (int64 i, bool c, float v) => (bool more, float w) {
        w = Sub(v, one) done = Equal(w, zero) more = Not(done) }> }"""


def write_layer(path, factor, data=None, activation="Tanh"):
    text = f"g (float[n,32] x) => (float[n,32] y) {{ m = MatMul(x, w) i = Identity(m) y = {activation}(i) }}"
    model = parse(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(32, dtype="f") * factor, "w"))
    onnx.save(model, path, save_as_external_data=data is not None, location=data)


def output_of(path):
    return run(path, {"x": np.linspace(-1, 1, 32, dtype="f")[None]})["y"]


@contextlib.contextmanager
def paused_run(folder, event, suffix, *words):
    """Run the command, and hold it at the first audit event about a file with this suffix while the block runs."""
    script = (
        "import sys\n"
        "from onnxkit.cli import main\n"
        "held = []\n"
        "def hold(event, details):\n"
        "    if not held and event == sys.argv[1] and any(str(it).endswith(sys.argv[2]) for it in details):\n"
        "        held.append(print('held', flush=True))\n"
        "        sys.stdin.readline()\n"
        "sys.addaudithook(hold)\n"
        "sys.exit(main(sys.argv[3:]))\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    child = subprocess.Popen([sys.executable, "-c", script, event, suffix, *words], cwd=folder, **pipes)
    try:
        assert child.stdout.readline() == "held\n"
        yield child
        child.communicate("\n", timeout=120)
    finally:
        child.kill()
        child.wait()


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_run_that_is_inside_the_runtime_can_be_stopped(tmp_path, name):
    onnx.save(parse(ENDLESS), tmp_path / "m.onnx")
    heeding = partial(signal.signal, getattr(signal, name), signal.SIG_DFL)  # under nohup, it would inherit SIG_IGN
    child = subprocess.Popen([*COMMAND, "slim", "m.onnx"], cwd=tmp_path, preexec_fn=heeding)
    try:
        while child.poll() is None and not any(tmp_path.glob(".onnxkit-*")):
            time.sleep(0.05)
        time.sleep(1)
        child.send_signal(getattr(signal, name))
        assert child.wait(timeout=15) == 130
    finally:
        child.kill()
    assert not list(tmp_path.glob(".onnxkit-*"))


@pytest.mark.parametrize("provider", ["cpu", "onnx.reference"])
def test_a_loop_that_never_ends_is_skipped(provider):
    verification = onnxkit.slim(parse(ENDLESS), provider=provider, timeout=0.3).report.verification
    assert verification.status == "skipped"
    assert "did not end within 0.3 s" in verification.reason


def test_running_out_of_memory_is_no_difference(monkeypatch):
    sessions, real = [], onnxruntime.InferenceSession.run

    def fail_on_the_result(session, *arguments):
        sessions.append(session)
        if session is not sessions[0]:
            raise RuntimeError("Exception caught: std::bad_alloc")
        return real(session, *arguments)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", fail_on_the_result)
    verification = onnxkit.slim(parse("g (float[n] x) => (float[n] y) { y = Relu(x) }")).report.verification
    assert (verification.status, verification.reason) == ("skipped", "the result does not run: it ran out of memory")


@pytest.mark.parametrize("in_place", [True, False])
def test_a_model_that_is_exported_again_meanwhile_is_noticed(tmp_path, monkeypatch, in_place):
    """The new file has the size and the date of the old one."""
    path, open_session = tmp_path / "m.onnx", onnxruntime.InferenceSession
    write_layer(path, 2)
    newer, sessions = path.read_bytes(), []
    write_layer(path, 1)
    before = path.stat()

    def export_during_the_second_session(*given, **named):
        sessions.append(given[0])
        if len(sessions) == 2:
            path.write_bytes(newer)
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        return open_session(*given, **named)

    monkeypatch.setattr(onnxruntime, "InferenceSession", export_during_the_second_session)
    with pytest.raises(onnxkit.ModelError, match="changed after"):
        onnxkit.slim(path, path if in_place else tmp_path / "out.onnx")
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (newer, [path])


def test_two_runs_on_one_output_leave_one_of_the_two_models(tmp_path):
    write_layer(tmp_path / "a.onnx", 1, "a.bin")
    write_layer(tmp_path / "b.onnx", 2, "b.bin", "Relu")
    with paused_run(tmp_path, "os.rename", "out.onnx", "slim", "a.onnx", "-o", "out.onnx"):
        second = subprocess.Popen([*COMMAND, "slim", "b.onnx", "-o", "out.onnx"], cwd=tmp_path)
        with contextlib.suppress(subprocess.TimeoutExpired):  # it waits for the lock
            second.wait(timeout=4)
    assert second.wait(timeout=120) == 0
    np.testing.assert_allclose(output_of(tmp_path / "out.onnx"), output_of(tmp_path / "b.onnx"))


def test_cuda_is_verified_without_tf32_and_with_its_libraries_loaded(monkeypatch):
    seen, open_session = [], onnxruntime.InferenceSession

    def open_on_cpu(model, options, providers, settings, **named):
        seen.append(dict(zip(providers, settings, strict=True))["CUDAExecutionProvider"])
        return open_session(model, options, ["CPUExecutionProvider"])

    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
    )
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: seen.append("loaded"))
    monkeypatch.setattr(onnxruntime, "InferenceSession", open_on_cpu)
    onnxkit.slim(parse("g (float[n] x) => (float[n] y) { y = Relu(x) }"), provider="cuda")
    assert seen == ["loaded", {"use_tf32": "0"}] * 2
