"""Run the command line as `python -m bayestwin`."""

from bayestwin.cli.main import main

if __name__ == "__main__":
    main()
