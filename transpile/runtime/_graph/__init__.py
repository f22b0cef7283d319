"""Facts about the FX graph being traced, and the edits to it that several repairs share."""
