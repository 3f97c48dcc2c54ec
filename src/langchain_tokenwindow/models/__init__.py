"""Which model a call goes to, and what is known about it."""
