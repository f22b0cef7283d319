"""`--from`: takes the sites to repair from a saved report of `explain`."""
