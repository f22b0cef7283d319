"""Plain PyTorch that Dynamo does not support, traced in an equivalent form."""
