"""Rules that replace a spelled-out computation by one op."""
