"""A fuzzer of the splicer: real code is laid out anew, and must get the same rewrite."""
