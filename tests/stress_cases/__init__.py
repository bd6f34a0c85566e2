"""The cases that stress.py draws."""
