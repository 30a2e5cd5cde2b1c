"""The command line: parsing the arguments, and dispatching to `bayestwin.commands`."""
