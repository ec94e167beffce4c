"""The client SDK. `Mesh` in mesh.py and `AsyncMesh` are thin fronts to client.py: start there."""
