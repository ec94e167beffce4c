import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # tests that import onnxruntime must not reach the internet
