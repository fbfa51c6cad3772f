"""``share=True``: what several ranks need of a file is read by one, and broadcast."""
