"""What the coordinator knows of the mesh: nodes, devices, links, data and capacity.

Start with `cluster_state.py`, which holds it all, and then `nodes.py`.
"""
