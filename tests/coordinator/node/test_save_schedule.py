import pytest

from edgesched_coordinator.node.save_schedule import SaveSchedule


@pytest.mark.parametrize(
    ("changes_until", "is_open", "expected"),
    [
        (0, False, []),
        (3, False, [(8, "closed")]),
        (3, True, [(48, "any")]),
        (100, False, [(31, "closed"), (62, "closed"), (93, "closed"), (105, "closed")]),
        (200, True, [(121, "any")]),
    ],
)
def test_when_a_folder_is_saved(changes_until, is_open, expected):
    schedule, saves = SaveSchedule(0), []
    for now in range(1, 200):
        if moment := schedule.looked(min(now, changes_until), is_open, now):
            schedule.saved()
            saves.append((now, moment))
    assert saves == expected
