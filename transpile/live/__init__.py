"""Repairs code that is already imported, where Dynamo really breaks."""
