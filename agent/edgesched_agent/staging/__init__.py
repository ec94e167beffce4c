"""Puts the data of a job where its worker needs it, and keeps it in device memory for later jobs.

Start at `staged_job.py`. `device_cache.py` tracks what each device holds, `writeback.py` gets outputs
from there to the disk, and `prefetch.py` moves the next inputs early.
"""
