"""The framework of the studies: their settings, the lesson that each writes, and how to list and run them."""
