"""The conditions and templates that several rules share, and their bridge to the analysis."""
