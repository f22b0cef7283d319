"""What runs around the backend: the last passes, the graph's wrapper and retries."""
