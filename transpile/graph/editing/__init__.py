"""What a pass may know about a graph, and the safe ways to change it."""
