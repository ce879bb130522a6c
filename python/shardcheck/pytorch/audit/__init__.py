"""The probes of `shardcheck audit`. They intervene and measure; src/audit judges. docs/audit.md has the method."""
