import sys

from onnxkit.cli import launch

sys.exit(launch())
