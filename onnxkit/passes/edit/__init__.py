"""Changes that the user asks for. Each is a pass that says what it has done, and is verified against that."""
