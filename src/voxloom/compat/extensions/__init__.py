"""The compiled modules beneath projects whose own Python stays in charge, such as `mmcv._ext`."""
