"""Reading one block of calls by one grammar."""
