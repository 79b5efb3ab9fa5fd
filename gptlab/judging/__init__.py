"""When an answer is right, and what it is worth: matching, built-in rewards and users' checkers."""
