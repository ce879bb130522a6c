"""Runs the programs under tests/support/programs in pairs, and knows the right answer for each pair."""
