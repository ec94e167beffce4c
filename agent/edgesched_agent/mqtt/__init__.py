"""MQTT, by which services reach the mesh. Every agent has a port (`proxy`) that leads to one `broker/`,
and publishes its `adverts` there. The coordinator answers through `gateway/`: start there.
"""
