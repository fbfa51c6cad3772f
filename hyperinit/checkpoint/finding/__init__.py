"""Which files are the checkpoint, and what is wrong with them."""
