"""One rank's record, for any framework: the plan, the C recorder and the end of the process."""
