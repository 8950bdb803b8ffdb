"""Where the `rota` command starts."""

import gc


def main() -> None:
    gc.disable()  # until the command is loaded, which saves about 4 ms
    from rota.cli import main as command_line

    command_line.main()


if __name__ == "__main__":
    main()
