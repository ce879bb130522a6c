"""What a steered run, a twin or a pinned rerun changes in the program."""
