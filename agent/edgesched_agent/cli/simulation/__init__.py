"""`edgesched simulate`: reads its lists (inputs.py), sums up a replay (figures.py), and shows the result."""
