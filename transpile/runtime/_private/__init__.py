"""Every use of torch's private API. `frames` loads with the runtime; the rest loads with Dynamo."""
