"""Each module starts one system as its makers advise, and gives the work that it can do."""
