"""What accounts have used. Each node writes usage records of its own (`writer`), the coordinator holds them
all (`store`), and the ledger keeps them. Start at `records`.
"""
