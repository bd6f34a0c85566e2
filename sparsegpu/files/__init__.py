"""Reading matrices from files, and writing them."""
