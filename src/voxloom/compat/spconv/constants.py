"""The switches that programs set on spconv."""

import os

SAVED_WEIGHT_LAYOUT = os.environ.get("SPCONV_SAVED_WEIGHT_LAYOUT", "")
"""The order of the axes in the checkpoints to be loaded: "KRSC" (spconv 2's own), "RSKC" or "RSCK"."""

# These tune spconv's own kernels, and have no effect here.
SPCONV_ALLOW_TF32 = False
SPCONV_DO_SORT = True
SPCONV_USE_DIRECT_TABLE = True
