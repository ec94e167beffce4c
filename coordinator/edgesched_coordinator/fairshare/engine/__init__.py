"""Fair share: whose job goes next, on which devices, and whose yields. Start at `arbiter`."""
