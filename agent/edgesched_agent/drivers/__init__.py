"""A folder for each kind of task, named as its row in `edgesched/_spec/kinds.py`. Start at `base.py`.

In a kind's folder, `driver.py` names its `Driver` class as `DRIVER`, and is loaded when first needed.
`__init__.py` is loaded at every start, so it imports little. It may define:

- `offers(settings)`: the fields of this node's `Profile` that say what it can run of the kind.
- `STATE_FOLDER`: if that has anything in it at the start, the driver is made at once, to clean up.
"""
