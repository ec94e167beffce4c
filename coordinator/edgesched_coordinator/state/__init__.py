"""What the coordinator knows of the mesh: nodes, devices, links, data and capacity."""
