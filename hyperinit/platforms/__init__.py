"""One adapter per framework. Each package registers itself without importing its framework."""
