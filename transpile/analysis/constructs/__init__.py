"""The code that breaks a graph: branches, scalar reads, masked rows, logs and expert loops."""
