"""The code of a `nest`, which is a loop that was captured from the user's own."""
