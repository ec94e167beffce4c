"""Readers of FPGA binaries. A format is one file here, and one row in formats.py."""

from edgesched_bitstreams.binaries.contents import Binary, BinaryArg, BinaryKernel
from edgesched_bitstreams.binaries.formats import inspect_file
from edgesched_bitstreams.binaries.matching import check_variant

__all__ = ["Binary", "BinaryArg", "BinaryKernel", "check_variant", "inspect_file"]
