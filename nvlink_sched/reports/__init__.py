"""Pure functions of a snapshot: capacity, explanations, findings and plans."""
