"""Private. Layouts, sources, the random stream and the fill loop; knows no framework."""
