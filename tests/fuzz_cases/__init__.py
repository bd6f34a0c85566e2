"""The cases that fuzz.py draws."""
