"""Private. Layouts, recipes, the random stream and the fill loop; knows no framework."""
