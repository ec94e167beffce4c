"""The kernel library: the kernels that ship with edgesched, and readers for those that users add.

Start at manifest.py, which says what a kernel declares. folder.py reads a kernel's folder, call.py checks
a call against the manifest, and binaries/ reads FPGA binaries. None of it is public API.
"""
