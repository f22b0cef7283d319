"""Runs `transpile fix` over other people's libraries, and checks that it harmed nothing."""
