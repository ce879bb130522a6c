"""How often the verdict is right. docs/accuracy.md has the method and the results."""
