"""Tables of rules that write one operator in terms of others."""
