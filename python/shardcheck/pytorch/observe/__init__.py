"""What the program does: its passes, gradients and updates."""
