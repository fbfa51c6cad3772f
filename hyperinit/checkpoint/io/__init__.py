"""Local, remote and hub files, read by range or mapped."""
