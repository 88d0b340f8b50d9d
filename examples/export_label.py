"""Label a scan with NumPy and ONNX Runtime alone, using the file that `export_onnx.py` writes.

    python examples/export_label.py labeller.onnx scan.bin labels.npy

The scan is in KITTI's format: float32 x, y, z and intensity.
"""

import sys

import numpy as np
import onnxruntime

model, scan, output = sys.argv[1:]
points = np.fromfile(scan, np.float32).reshape(-1, 4)[:, :3]
labels, scores = onnxruntime.InferenceSession(model).run(None, {"points": points})
np.save(output, labels)
print(f"{len(labels):,} points, by label: {np.bincount(labels).tolist()}")
