"""The one table of options, from which come the flags, the settings, the typed keywords and the reference page.

Nothing here imports onnx or numpy, so that `--help` is quick.
"""
