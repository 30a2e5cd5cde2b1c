"""The steps of each command. `cli/app.py` parses the arguments, and calls the `run` of one module here."""
