"""What the program trains: its modules, parameters and master copies."""
