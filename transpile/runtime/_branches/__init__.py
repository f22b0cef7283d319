"""If-conversion: traces both arms of a branch and merges their results. Also loops."""
