# Both run serially, since models may share a data file. `args: [--jobs, "4"]` works on several at once.
- id: onnxkit-slim
  name: onnxkit slim
  description: Slim ONNX models in place. A model that cannot be verified is left as it is.
  entry: onnxkit slim --in-place --strict --brief --skip-lfs-pointers --cache .onnxkit_cache
  language: python
  additional_dependencies: ["onnxruntime>=1.32"]
  files: (?i)\.onnx$
  require_serial: true

- id: onnxkit-check
  name: onnxkit check
  description: Fail if an ONNX model is not slim. Changes nothing.
  entry: onnxkit slim --check --skip-lfs-pointers --cache .onnxkit_cache
  language: python
  additional_dependencies: ["onnxruntime>=1.32"]
  files: (?i)\.onnx$
  require_serial: true
