"""The private API of Dynamo that only `compile`, `explain` and `export` need."""
