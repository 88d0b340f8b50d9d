"""The switches that programs set on spconv, or read from it."""

import os

if "SPCONV_FILTER_HWIO" in os.environ:
    raise NotImplementedError("spconv: SPCONV_FILTER_HWIO is set, and 2.3 refuses it. Set SPCONV_SAVED_WEIGHT_LAYOUT.")

SAVED_WEIGHT_LAYOUT = os.environ.get("SPCONV_SAVED_WEIGHT_LAYOUT", "")
"""The order of the axes in the checkpoints to be loaded: "KRSC" (spconv 2's own), "RSKC" or "RSCK"."""

# These say that a layer's weight is (out_channels, *kernel_size, in_channels). Layers refuse other values.
ALL_WEIGHT_IS_KRSC = True
FILTER_HWIO = False

# These tune or debug spconv's own kernels, and have no effect here.
DISABLE_JIT = False
SPCONV_ALLOW_TF32 = False
SPCONV_CPP_GEMM = True
SPCONV_CPP_INDICE_PAIRS = True
SPCONV_DEBUG_SAVE_PATH = ""
SPCONV_DEBUG_WEIGHT = False
SPCONV_DO_SORT = True
SPCONV_FX_TRACE_MODE = False
SPCONV_USE_DIRECT_TABLE = True
