"""How much of a disk one service's results may take."""

from edgesched._spec import limits


def is_full(unread_bytes: int, free_bytes: int) -> bool:
    """It may have as much as is left, so one service takes half at most, two a third each, and so on."""
    return unread_bytes > free_bytes


def read_room_bytes(unread_bytes: int, free_bytes: int) -> int:
    """For the payloads that it has read. They are all dropped before it is full."""
    return min(limits.READ_RESULT_BYTES, max(0, free_bytes - unread_bytes) // 2)
