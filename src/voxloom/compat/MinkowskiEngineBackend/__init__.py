"""The package around the compiled part of MinkowskiEngine."""
