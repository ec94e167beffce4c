"""edgesched beside Ray, Dask, Celery and LitServe."""
