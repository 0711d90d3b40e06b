"""Parse review files into the records of data.py."""
