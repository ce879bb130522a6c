"""Runs the programs under tests/programs in pairs, and knows the right answer for each pair."""
