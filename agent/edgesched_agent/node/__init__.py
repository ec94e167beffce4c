"""What most parts of an agent need to know of their own node: who it is (start at `local`), its
connection to the coordinator, its advert and its warnings.
"""
