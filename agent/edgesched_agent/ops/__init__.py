"""An operator's tools for one box: `install` and `doctor`."""
