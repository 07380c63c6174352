"""`optimum-cli lowbit`. The build installs a copy of this file into the namespace where Optimum looks for commands."""

import argparse
import sys

from optimum.commands.base import BaseOptimumCLICommand, CommandInfo


class LowBitCommand(BaseOptimumCLICommand):
    COMMAND = CommandInfo(name="lowbit", help="Run Transformers models in 2 to 8 bits.")

    @staticmethod
    def parse_args(parser: argparse.ArgumentParser) -> None:
        # Optimum builds the parser of every command at each start, and its others should not wait for our imports.
        if LowBitCommand.COMMAND.name in sys.argv[1:2]:
            from hf_lowbit_cli import add_commands

            add_commands(parser)

    def run(self) -> None:
        from hf_lowbit_cli import run_command

        sys.exit(run_command(self.args))


REGISTER_COMMANDS = [LowBitCommand]
