"""Steps without a rule: a pure function runs on plain values, and no gradient passes through it."""
