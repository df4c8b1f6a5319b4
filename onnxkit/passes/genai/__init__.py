"""Makes a decoder fit onnxruntime-genai, which keeps its cache in one buffer that no step copies."""
