"""Every use that the graph stage makes of torch's private API."""
