"""`python -m ef21` is the `ef21` command."""

from ef21.cli.main import main

if __name__ == "__main__":
    main()
