"""A replica's worker process, which holds one model in onnxruntime."""

import os

# Otherwise onnxruntime reports to its maker, starting as it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
