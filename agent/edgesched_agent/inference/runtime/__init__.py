"""A replica's worker process, which holds one model in onnxruntime."""
